//! Topic names and filters (MQTT 5 section 4.7). They are bytes here: the codec has checked the UTF-8.

/// The longest topic or filter that fits in a packet.
pub const MAX_LEN: usize = u16::MAX as usize;

const SHARE: &[u8] = b"$share/";

/// The levels of a topic or filter.
pub fn levels(topic: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    topic.split(|&byte| byte == b'/')
}

/// The first level, and what follows its separator if it has one.
pub(crate) fn split_level(topic: &[u8]) -> (&[u8], Option<&[u8]>) {
    match topic.iter().position(|&byte| byte == b'/') {
        Some(at) => (&topic[..at], Some(&topic[at + 1..])),
        None => (topic, None),
    }
}

/// A topic's first `count` levels, or all of it if it has no more.
pub(crate) fn first_levels(topic: &[u8], count: usize) -> &[u8] {
    let len: usize = levels(topic).take(count).map(|level| level.len() + 1).sum();
    &topic[..len.saturating_sub(1)]
}

/// Whether the text holds `+` or `#`.
pub fn has_wildcard(text: &[u8]) -> bool {
    text.iter().fold(false, |found, &byte| found | (byte == b'+') | (byte == b'#'))
}

/// Whether a message can be published under this name.
pub fn is_valid_name(topic: &[u8]) -> bool {
    (1..=MAX_LEN).contains(&topic.len()) && !has_wildcard(topic) && !topic.contains(&0)
}

/// Whether the text holds a Disallowed Unicode code point (MQTT 5 section 1.5.4): a control character or a
/// non-character. A receiver may treat that as a malformed packet, and Mosquitto's clients do.
#[cfg_attr(not(target_os = "none"), inline(always))]
pub fn has_disallowed_character(text: &[u8]) -> bool {
    has_byte(text, |byte| !matches!(byte, b' '..=b'~')) && has_disallowed_code_point(text)
}

#[cold]
fn has_disallowed_code_point(text: &[u8]) -> bool {
    text.utf8_chunks().any(|chunk| chunk.valid().contains(is_disallowed))
}

pub(crate) fn is_disallowed(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{FDD0}'..='\u{FDEF}') || u32::from(letter) & 0xFFFE == 0xFFFE
}

/// Whether `is_rare` holds for any byte. It checks blocks of 16 bytes, which compile to a few vector instructions.
#[cfg_attr(not(target_os = "none"), inline(always))]
pub(crate) fn has_byte(text: &[u8], is_rare: impl Fn(u8) -> bool) -> bool {
    let is_in = |bytes: &[u8]| bytes.iter().fold(false, |found, &byte| found | is_rare(byte));
    let Some(last) = text.last_chunk::<16>() else { return is_in(text) };
    for block in text.as_chunks::<16>().0 {
        if is_in(block) {
            return true;
        }
    }
    is_in(last)
}

/// Whether each wildcard fills a level, and `#` only the last [MQTT-4.7.1-1] [MQTT-4.7.1-2].
pub fn is_valid_filter(filter: &[u8]) -> bool {
    let before_last = &filter[..filter.len().saturating_sub(1)];
    (1..=MAX_LEN).contains(&filter.len())
        && !filter.contains(&0)
        && !before_last.contains(&b'#')
        && levels(filter).all(|level| level.len() == 1 || !has_wildcard(level))
}

/// Whether a valid filter matches a topic name.
pub fn matches(filter: &[u8], topic: &[u8]) -> bool {
    if topic.starts_with(b"$") && matches!(filter.first(), Some(b'+' | b'#')) {
        return false; // [MQTT-4.7.2-1]
    }
    let (mut filter, mut topic) = (filter, topic);
    loop {
        let same = filter.iter().zip(topic).take_while(|(a, b)| a == b).count();
        (filter, topic) = (&filter[same..], &topic[same..]);
        match filter {
            [] | b"/#" => return topic.is_empty(),
            [b'#'] => return true,
            [b'+', rest @ ..] => (filter, topic) = (rest, &topic[split_level(topic).0.len()..]),
            _ => return false,
        }
    }
}

/// Whether some topic matches both filters.
pub fn overlap(one: &[u8], other: &[u8]) -> bool {
    let hides = |a: &[u8], b: &[u8]| a.starts_with(b"$") && matches!(b.first(), Some(b'+' | b'#'));
    if hides(one, other) || hides(other, one) {
        return false;
    }
    let (mut one, mut other) = (levels(one), levels(other));
    loop {
        match (one.next(), other.next()) {
            (Some(b"#"), _) | (_, Some(b"#")) | (None, None) => return true,
            (Some(a), Some(b)) if a == b || a == b"+" || b == b"+" => {}
            _ => return false,
        }
    }
}

/// A valid filter as a subscriber writes it, with its `$share/{ShareName}/` taken off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter<'a> {
    /// The ShareName, if the subscription is shared.
    pub share: Option<&'a [u8]>,
    /// What topics are matched against.
    pub pattern: &'a [u8],
}

impl<'a> Filter<'a> {
    /// `None` if the filter or its ShareName is invalid [MQTT-4.8.2-1] [MQTT-4.8.2-2].
    pub fn parse(text: &'a [u8]) -> Option<Self> {
        let Some(shared) = text.strip_prefix(SHARE) else {
            return is_valid_filter(text).then_some(Self { share: None, pattern: text });
        };
        let (name, pattern) = split_level(shared);
        let pattern = pattern.filter(|pattern| is_valid_name(name) && is_valid_filter(pattern))?;
        Some(Self { share: Some(name), pattern })
    }

    /// The filter as a subscriber writes it.
    pub fn to_vec(self) -> alloc::vec::Vec<u8> {
        match self.share {
            Some(name) => [SHARE, name, b"/", self.pattern].concat(),
            None => self.pattern.to_vec(),
        }
    }
}
