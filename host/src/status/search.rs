//! The text that a viewer looks for.

/// Matches any text that contains it, in upper or lower case. An empty one matches all.
#[derive(Clone, Default)]
pub(super) struct Search(String);

/// Each letter is lowered by itself, as `str::to_lowercase` would treat a sigma at the end of the text differently.
fn lowercase(text: &str) -> String {
    text.chars().flat_map(char::to_lowercase).collect()
}

impl Search {
    pub fn new(text: &str) -> Self {
        Self(lowercase(text))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, text: &[u8]) -> bool {
        // This runs on the broker's thread for every client, so the usual case allocates nothing.
        if self.is_empty() {
            true
        } else if text.is_ascii() {
            text.windows(self.0.len()).any(|part| part.eq_ignore_ascii_case(self.0.as_bytes()))
        } else {
            lowercase(&String::from_utf8_lossy(text)).contains(&self.0)
        }
    }

    pub fn matches_any<T: AsRef<[u8]>>(&self, texts: impl IntoIterator<Item = T>) -> bool {
        texts.into_iter().any(|text| self.matches(text.as_ref()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_is_ignored_in_any_script() {
        for (search, text) in [("PUMP", "a-Pump-7"), ("köln", "KÖLN"), ("ΟΣ", "ΚΟΣΜΟ"), ("", "")] {
            assert!(Search::new(search).matches(text.as_bytes()), "{search}");
        }
        assert!(!Search::new("köln").matches_any(["koln", "k", "kö"]));
    }
}
