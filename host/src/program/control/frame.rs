//! What passes over the control socket. The command sends its request as a line of JSON. The broker answers with
//! frames, each of which is a byte for its kind, a big-endian length of four bytes, and a body.

use std::io::{self, ErrorKind, Read, Write};

use crate::store::Manifest;

#[derive(Debug)]
pub(super) enum Frame<'a> {
    /// For the command's standard output.
    Output(&'a [u8]),
    /// How far the job has come.
    Progress(&'a str),
    /// The start of a backup.
    Manifest(Manifest),
    /// The name of a file of a backup, and its next bytes.
    Piece(&'a str, &'a [u8]),
    /// The last frame after a success.
    Done,
    /// The last frame after a failure, with its cause.
    Failed(&'a str),
}

impl<'a> Frame<'a> {
    pub fn write(&self, mut out: impl Write) -> io::Result<()> {
        let (kind, parts): (u8, &[&[u8]]) = match self {
            Self::Output(bytes) => (b'o', &[bytes]),
            Self::Progress(line) => (b'p', &[line.as_bytes()]),
            Self::Manifest(manifest) => (b'm', &[&serde_json::to_vec(manifest)?]),
            Self::Piece(name, bytes) => (b'f', &[name.as_bytes(), b"\n", bytes]),
            Self::Done => (b'd', &[]),
            Self::Failed(cause) => (b'e', &[cause.as_bytes()]),
        };
        let len =
            u32::try_from(parts.iter().map(|part| part.len()).sum::<usize>()).map_err(io::Error::other)?;
        out.write_all(&[&[kind][..], &len.to_be_bytes()].concat())?;
        parts.iter().try_for_each(|part| out.write_all(part))
    }

    /// Reads a frame, and keeps its body in `buffer`.
    pub fn read(mut from: impl Read, buffer: &'a mut Vec<u8>) -> io::Result<Self> {
        let mut head = [0; 5];
        from.read_exact(&mut head)?;
        let [kind, len @ ..] = head;
        let len = u64::from(u32::from_be_bytes(len));
        buffer.clear();
        if (from.take(len).read_to_end(buffer)? as u64) < len {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Self::decode(kind, buffer).ok_or(ErrorKind::InvalidData.into())
    }

    fn decode(kind: u8, body: &'a [u8]) -> Option<Self> {
        let text = |bytes| str::from_utf8(bytes).ok();
        Some(match kind {
            b'o' => Self::Output(body),
            b'p' => Self::Progress(text(body)?),
            b'm' => Self::Manifest(serde_json::from_slice(body).ok()?),
            b'f' => {
                let end = body.iter().position(|&byte| byte == b'\n')?;
                Self::Piece(text(&body[..end])?, &body[end + 1..])
            }
            b'd' => Self::Done,
            b'e' => Self::Failed(text(body)?),
            _ => return None,
        })
    }
}
