//! Numbers, times and names, formatted for people.

use alloc::format;
use alloc::string::{String, ToString};
use core::time::Duration;

use super::LONGEST_TEXT;
use crate::log::Escaped;

/// A time in its two largest units, such as `1 h 5 min`.
pub fn duration(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{} d {} h", seconds / 86_400, seconds / 3600 % 24),
    }
}

/// A size in the largest unit that fits, such as `1.5 KiB`.
pub fn bytes(count: u64) -> String {
    match count.checked_ilog(1024).unwrap_or(0).min(4) {
        0 => format!("{count} B"),
        power => {
            let tenths = (((u128::from(count) * 20) >> (10 * power)) as u64).div_ceil(2);
            format!("{}.{} {}", tenths / 10, tenths % 10, ["KiB", "MiB", "GiB", "TiB"][power as usize - 1])
        }
    }
}

/// A number with commas between its thousands.
pub fn number(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", number(count / 1000), count % 1000),
    }
}

/// A number with a noun, such as `1 link` or `2 links`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

/// A client's text within a sentence. A long one loses its middle, as similar names often differ only at the end.
pub(super) fn name(text: &str) -> String {
    const HEAD: usize = 44;
    const TAIL: usize = 16;
    if text.len() <= HEAD + TAIL + '…'.len_utf8() {
        return Escaped(text).to_string();
    }
    let (head, tail) = (text.floor_char_boundary(HEAD), text.ceil_char_boundary(text.len() - TAIL));
    format!("{}…{}", Escaped(&text[..head]), Escaped(&text[tail..]))
}

/// A command with clients' texts as its last arguments, quoted for a POSIX shell. It is `None` if a text is not fit to
/// be pasted into a terminal, or may have been cut.
pub(super) fn command(start: &str, arguments: &[&str]) -> Option<String> {
    let separator = if arguments.iter().any(|argument| argument.starts_with('-')) { " --" } else { "" };
    arguments.iter().try_fold(format!("{start}{separator}"), |line, &argument| {
        let is_plain = argument.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-./:@".contains(&byte));
        if argument.len() + char::MAX.len_utf8() > LONGEST_TEXT || Escaped(argument).to_string() != argument {
            None
        } else if is_plain {
            Some(format!("{line} {argument}"))
        } else {
            Some(format!("{line} '{}'", argument.replace('\'', r"'\''")))
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_change_at_their_boundaries() {
        let times = [59, 60, 3599, 3600, 90_000].map(|seconds| duration(Duration::from_secs(seconds)));
        assert_eq!(times, ["59 s", "1 min 0 s", "59 min 59 s", "1 h 0 min", "1 d 1 h"]);
        assert_eq!([0, 1023, 1536, u64::MAX].map(bytes), ["0 B", "1023 B", "1.5 KiB", "16777216.0 TiB"]);
        assert_eq!([1, 1_002_003].map(|count| counted(count, "link")), ["1 link", "1,002,003 links"]);
    }

    #[test]
    fn a_long_name_keeps_both_its_ends() {
        assert_eq!(
            name(&format!("a\n{}z", "é".repeat(90))),
            format!(r"a\n{}…{}z", "é".repeat(21), "é".repeat(7))
        );
    }

    #[test]
    fn a_name_stays_one_argument_of_a_command() {
        let commands = ["w-1", "-h", "a'; b $c"].map(|argument| command("x", &[argument]).unwrap());
        assert_eq!(commands, ["x w-1", "x -- -h", r"x 'a'\''; b $c'"]);
        assert_eq!([command("x", &["a", "a\nb"]), command("x", &[&"a".repeat(300)])], [None, None]);
    }
}
