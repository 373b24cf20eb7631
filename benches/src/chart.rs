//! Charts in SVG.

pub struct Panel {
    pub title: &'static str,
    pub bars: Vec<(String, f64)>,
}

/// Two panels to a row.
pub fn bars(panels: &[Panel]) -> String {
    let height = 60 + 20 * panels.iter().map(|panel| panel.bars.len()).max().unwrap_or(0);
    let mut body = String::new();
    for (index, Panel { title, bars }) in panels.iter().enumerate() {
        body += &format!(
            "<g transform='translate({} {})'>\n",
            index % 2 * 470 + 10,
            index / 2 * height + 25
        );
        body += &format!("<text font-weight='bold'>{title}: locks per second</text>\n");
        let most = bars.iter().map(|(_, rate)| *rate).fold(1.0, f64::max);
        for (row, (name, rate)) in bars.iter().enumerate() {
            let (y, width) = (row * 20 + 24, rate / most * 210.0);
            let colour = if name.starts_with("lockattr") { "#c2410c" } else { "#94a3b8" };
            body += &format!(
                "<text x='185' y='{y}' text-anchor='end'>{name}</text><rect x='192' y='{}' width='{width:.0}' height='14' \
                 fill='{colour}'/><text x='{:.0}' y='{y}'>{rate:.0}</text>\n",
                y - 12,
                width + 197.0
            );
        }
        body += "</g>\n";
    }
    page(panels.len().div_ceil(2) * height, &body)
}

pub struct Curve {
    pub name: &'static str,
    /// Calls offered as a multiple of capacity, and calls served as a share of it.
    pub points: Vec<(f64, f64)>,
}

pub fn lines(curves: &[Curve]) -> String {
    let (x, y) = (|load: f64| 200.0 + load.log2() * 130.0, |share: f64| 290.0 - share * 220.0);
    let mut body = "<text x='10' y='20' font-weight='bold'>Calls served, as a share of capacity, against calls offered, as a multiple of it</text>\n".to_owned();
    for share in [0.0, 0.25, 0.5, 0.75, 1.0] {
        let y = y(share);
        body += &format!(
            "<path d='M60 {y}H780' stroke='#e2e8f0'/><text x='52' y='{}' text-anchor='end'>{share}</text>\n",
            y + 4.0
        );
    }
    for (load, _) in curves.first().iter().flat_map(|curve| &curve.points) {
        body += &format!("<text x='{:.0}' y='310' text-anchor='middle'>{load}x</text>\n", x(*load));
    }
    for (row, (Curve { name, points }, colour)) in
        curves.iter().zip(["#c2410c", "#2563eb", "#64748b"]).enumerate()
    {
        let points: String = points
            .iter()
            .map(|(load, share)| format!("{:.0},{:.0} ", x(*load), y(*share)))
            .collect();
        body += &format!(
            "<polyline points='{points}' fill='none' stroke='{colour}' stroke-width='2.5'/><text x='800' y='{}' fill='{colour}'>{name}</text>\n",
            74 + row * 20
        );
    }
    page(325, &body)
}

fn page(height: usize, body: &str) -> String {
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='950' height='{height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
    )
}
