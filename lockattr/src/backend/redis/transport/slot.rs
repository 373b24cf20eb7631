//! Cluster hash slots, and names that land in a chosen one.

const SLOTS: u16 = 16384;

fn crc(text: &str) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(text.as_bytes())
}

pub(super) fn of(key: &str) -> u16 {
    let tag = key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map(|(tag, _)| tag);
    crc(tag.filter(|tag| !tag.is_empty()).unwrap_or(key)) % SLOTS
}

/// `base` and a hash tag, such that the name is in `slot` whatever follows it.
///
/// The key itself cannot be the tag, since it may hold braces. A `base` with a closed pair of
/// braces has decided the matter, and is returned as it is.
pub(super) fn name_in(slot: u16, base: &str) -> String {
    let opened = format!("{base}{{");
    let lead = opened.split_once('{').map_or("", |(_, lead)| lead);
    if lead.contains('}') {
        return base.into();
    }
    // The last two bytes of a text can give it any checksum. One stem in 17 makes them readable.
    let wanted = (0..16)
        .fold(slot, |crc, _| if crc & 1 == 1 { (crc ^ 0x1021) >> 1 | 0x8000 } else { crc >> 1 });
    let name = (0..u32::MAX).find_map(|stem| {
        let [a, b] = (wanted ^ crc(&format!("{lead}{stem}"))).to_be_bytes().map(char::from);
        (a.is_ascii_alphanumeric() && b.is_ascii_alphanumeric())
            .then(|| format!("{opened}{stem}{a}{b}}}:"))
    });
    name.unwrap_or_else(|| base.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_match_the_cluster_specification() {
        assert_eq!(of("123456789"), 0x31C3);
        assert_eq!(of("a{user}b{c}"), of("user"));
        assert_eq!(of("a{{b}}"), of("{b"));
        assert_ne!(of("a{}{b}"), of("b"));
    }

    #[test]
    fn every_slot_has_a_name() {
        for base in ["app:wake:", "odd}{prefix:"] {
            for slot in 0..SLOTS {
                let name = name_in(slot, base);
                assert!(name.starts_with(base));
                assert_eq!(of(&format!("{name}client")), slot, "{name}");
            }
        }
    }
}
