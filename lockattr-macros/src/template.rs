//! Key templates: `stock:<items[].sku>`.

#[derive(Debug, PartialEq)]
pub(crate) enum Piece {
    Text(String),
    Value(Placeholder),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Placeholder {
    /// As written, for messages.
    pub(crate) source: String,
    /// A parameter or `self`, without `r#`.
    pub(crate) root: String,
    pub(crate) steps: Vec<Step>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    Field(String),
    Index(usize),
    Method(String),
    Each,
}

impl Placeholder {
    /// The steps up to and including the last `[]`.
    pub(crate) fn loops(&self) -> &[Step] {
        let last = self.steps.iter().rposition(|step| *step == Step::Each);
        &self.steps[..last.map_or(0, |last| last + 1)]
    }
}

pub(crate) fn parse(template: &str) -> Result<Vec<Piece>, String> {
    let mut pieces = Vec::new();
    let mut text = String::new();
    let mut rest = template;
    while let Some(at) = rest.find(['<', '>']) {
        text.push_str(&rest[..at]);
        rest = &rest[at..];
        if rest.starts_with("<<") || rest.starts_with(">>") {
            text.push_str(&rest[..1]);
            rest = &rest[2..];
        } else if rest.starts_with('>') {
            return Err("this `>` closes no placeholder; write `>>` for a literal `>`".into());
        } else {
            let (source, after) = rest[1..].split_once('>').ok_or_else(|| {
                format!("`{rest}` is not closed: add `>`, or write `<<` for a literal `<`")
            })?;
            pieces.extend((!text.is_empty()).then(|| Piece::Text(std::mem::take(&mut text))));
            pieces.push(Piece::Value(placeholder(source)?));
            rest = after;
        }
    }
    text.push_str(rest);
    pieces.extend((!text.is_empty()).then_some(Piece::Text(text)));
    Ok(pieces)
}

/// Whether it has one, even if the rest would not parse.
pub(crate) fn has_placeholder(text: &str) -> bool {
    let text = text.replace("<<", " ");
    let mut bracketed = text.split('<').skip(1).filter_map(|rest| rest.split_once('>'));
    bracketed.any(|(source, _)| placeholder(source).is_ok())
}

fn placeholder(source: &str) -> Result<Placeholder, String> {
    let invalid = || {
        format!(
            "`<{source}>` is not a placeholder: name a parameter or `self`, then fields, methods \
             without arguments or `[]`, as in `<order.id>`, `<user.id()>` or `<items[].sku>`"
        )
    };
    let mut root = None;
    let mut steps = Vec::new();
    for part in source.trim().split('.') {
        let bare = part.trim_end_matches("[]");
        if root.is_none() {
            root = Some(if bare == "self" {
                "self".into()
            } else {
                name(bare).ok_or_else(invalid)?
            });
        } else if let Some(method) = bare.strip_suffix("()") {
            steps.push(Step::Method(name(method).ok_or_else(invalid)?));
        } else if bare.starts_with(|c: char| c.is_ascii_digit()) {
            steps.push(Step::Index(bare.parse::<u16>().map_err(|_| invalid())?.into()));
        } else {
            steps.push(Step::Field(name(bare).ok_or_else(invalid)?));
        }
        steps.extend((0..(part.len() - bare.len()) / 2).map(|_| Step::Each));
    }
    Ok(Placeholder { source: source.into(), root: root.ok_or_else(invalid)?, steps })
}

/// An identifier that can be written raw, so `<item.type>` and `<item.r#type>` are the same.
fn name(text: &str) -> Option<String> {
    let text = text.strip_prefix("r#").unwrap_or(text);
    let plain = text.chars().all(|c| c == '_' || c.is_alphanumeric())
        && text.starts_with(|c: char| c == '_' || c.is_alphabetic())
        && !["_", "self", "Self", "super", "crate"].contains(&text);
    (plain && syn::parse_str::<syn::Ident>(&format!("r#{text}")).is_ok()).then(|| text.into())
}

/// Finds `name` written in another library's syntax. Returns that text, and the path in it.
pub(crate) fn foreign_mention<'a>(text: &'a str, name: &str) -> Option<(&'a str, &'a str)> {
    let in_name = |c: char| c == '_' || c.is_alphanumeric();
    text.match_indices(name).find_map(|(at, _)| {
        let before = &text[..at];
        let opener = ["${", "#{", "{{", "{", "#", "$"]
            .into_iter()
            .find(|opener| before.trim_end().ends_with(opener))?;
        let length = text[at..].find(|c| !in_name(c) && c != '.').unwrap_or(text.len() - at);
        let path = text[at..at + length].trim_end_matches('.');
        if path.split('.').next() != Some(name) {
            return None;
        }
        let mut end = at + path.len();
        if opener.ends_with('{') {
            // `{order:<id>}` and `{order-7}` are hash tags around literal text.
            let closers = ["}}", "}", " }}", " }", ":?}", "()}"];
            end += closers.into_iter().find(|closer| text[end..].starts_with(closer))?.len();
        }
        Some((&text[before.trim_end().len() - opener.len()..end], path))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};

    fn escape(text: &str) -> String {
        text.replace('<', "<<").replace('>', ">>")
    }

    #[test]
    fn reads_every_kind_of_step() {
        let pieces = parse("<a[].r#type.0.id()[]>").unwrap();
        let [Piece::Value(value)] = &pieces[..] else { panic!("{pieces:?}") };
        assert_eq!(
            value.steps,
            [
                Step::Each,
                Step::Field("type".into()),
                Step::Index(0),
                Step::Method("id".into()),
                Step::Each
            ]
        );
    }

    #[test]
    fn rejects_what_is_not_a_path() {
        for template in
            ["<>", "<a", "a>", "<a.>", "<a[0]>", "<a.f(1)>", "<a + b>", "<f()>", "<a.self>", "<a²>"]
        {
            assert!(parse(template).is_err(), "{template}");
        }
    }

    #[test]
    fn finds_a_placeholder_in_any_text() {
        for text in ["<a>", "a->b:<c.d()>", "<<<a>"] {
            assert!(has_placeholder(text), "{text}");
        }
        for text in ["<<a>>", "<{a}>", "{:<5}>", "<1>", "a<b"] {
            assert!(!has_placeholder(text), "{text}");
        }
    }

    #[test]
    fn spots_other_libraries_syntax() {
        for written in ["#sku", "{sku}", "${sku}", "#{sku}", "$sku", "{{ sku }}", "{sku:?}"] {
            assert_eq!(foreign_mention(&format!("a:{written}:b"), "sku"), Some((written, "sku")));
        }
        assert_eq!(foreign_mention("#order.id", "order"), Some(("#order.id", "order.id")));
        for text in ["sku:", "{skus}", "#sku_id", "{sku:", "{sku-7}"] {
            assert_eq!(foreign_mention(text, "sku"), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn escaped_text_survives(before in "[<>{}a-zé: ]{1,12}", root in "x[a-z_0-9]{0,6}", after in "[<>{}a-zé: ]{1,12}") {
            let value = Placeholder { source: root.clone(), root: root.clone(), steps: vec![] };
            let template = format!("{}<{root}>{}", escape(&before), escape(&after));
            prop_assert_eq!(parse(&template), Ok(vec![Piece::Text(before), Piece::Value(value), Piece::Text(after)]));
        }

        #[test]
        fn whatever_is_accepted_prints_back(template in "[<>a-c.()\\[\\]0é#]{0,12}|<\\PC{0,4}>") {
            if let Ok(pieces) = parse(&template) {
                let printed: String = pieces.iter().map(|piece| match piece {
                    Piece::Text(text) => escape(text),
                    Piece::Value(value) => format!("<{}>", value.source),
                }).collect();
                prop_assert_eq!(printed, template);
            }
        }

        #[test]
        fn every_step_of_a_path_is_read(steps in prop::collection::vec("\\.x[a-z_é]{0,3}(\\(\\))?|\\.[1-9][0-9]?|\\[\\]", 0..6)) {
            let pieces = parse(&format!("<self{}>", steps.concat())).unwrap();
            let [Piece::Value(value)] = &pieces[..] else { panic!("{pieces:?}") };
            let printed: Vec<_> = value.steps.iter().map(|step| match step {
                Step::Field(name) => format!(".{name}"),
                Step::Index(index) => format!(".{index}"),
                Step::Method(name) => format!(".{name}()"),
                Step::Each => "[]".into(),
            }).collect();
            prop_assert_eq!(printed, steps);
        }

        #[test]
        fn a_foreign_mention_is_a_part_of_the_text(text in "([$#{} .:é\u{a0}]|sku){0,10}|\\PC{0,20}") {
            if let Some((written, path)) = foreign_mention(&text, "sku") {
                prop_assert!(text.contains(written) && written.contains(path) && path.starts_with("sku"));
            }
        }
    }
}
