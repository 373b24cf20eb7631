//! The manual's chart, in SVG.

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

fn page(height: usize, body: &str) -> String {
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='950' height='{height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
    )
}
