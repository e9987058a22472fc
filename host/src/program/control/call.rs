//! The command's end of the control socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use super::Request;
use super::frame::Frame;
use crate::engine::control;
use crate::program::backup::Copying;
use crate::program::progress::Progress;
use crate::program::{Failure, failed};

/// A broker that is working says so at least once a second.
const SILENCE: Duration = Duration::from_secs(3);
const MOST_SILENCES: usize = 20;
const NO_ANSWER: &str = "does not answer, and may still carry the command out";

/// A connection to a running broker, for one request.
pub(in crate::program) struct Call {
    stream: BufReader<UnixStream>,
    body: Vec<u8>,
    progress: Progress,
}

impl Call {
    /// `None` if no broker listens on the socket.
    pub fn connect(socket: &Path) -> Result<Option<Self>, Failure> {
        let connected = control::connect(socket)
            .and_then(|stream| stream.set_read_timeout(Some(SILENCE)).map(|()| BufReader::new(stream)));
        let advice = match connected.as_ref().map_err(io::Error::kind) {
            // A broker that was killed leaves its socket behind.
            Err(ErrorKind::NotFound | ErrorKind::ConnectionRefused) => return Ok(None),
            Err(ErrorKind::PermissionDenied) => ". Run this as root, or as the broker's user",
            _ => "",
        };
        let stream = connected
            .map_err(|error| failed(format!("cannot open {}: {error}{advice}", socket.display())))?;
        Ok(Some(Self { stream, body: Vec::new(), progress: Progress::new() }))
    }

    /// Makes a request, and prints the answer.
    pub fn print(mut self, request: &Request, out: &mut impl Write) -> Result<(), Failure> {
        self.send(request);
        while let Some(frame) = self.next()? {
            let Frame::Output(bytes) = frame else { continue };
            match out.write_all(bytes) {
                // The reader has seen enough, as `head` does. A change prints only once it is complete.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
                written => written.map_err(failed)?,
            }
        }
        Ok(())
    }

    /// Writes a backup of the broker's store.
    pub fn back_up(mut self, to: &Path, out: &mut impl Write) -> Result<(), Failure> {
        let mut copying = Copying::begin(to).map_err(failed)?;
        self.send(&Request::Backup { to: std::path::absolute(to).map_err(failed)?.display().to_string() });
        while let Some(frame) = self.next()? {
            match frame {
                Frame::Manifest(manifest) => copying.expect(manifest),
                Frame::Piece(name, bytes) => copying.write(name, bytes).map_err(failed)?,
                _ => {}
            }
        }
        copying.finish(out).map_err(failed)
    }

    fn send(&mut self, request: &Request) {
        // If the broker has refused the connection, the first read tells why.
        self.stream.get_mut().write_all(format!("{}\n", serde_json::json!(request)).as_bytes()).ok();
    }

    /// The next frame, or `None` after the last. It shows progress, and turns a failure into an error.
    fn next(&mut self) -> Result<Option<Frame<'_>>, Failure> {
        for _ in 1..MOST_SILENCES {
            if !self.stream.fill_buf().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                break;
            }
            self.progress.show(format_args!("The broker {NO_ANSWER}, even if you interrupt this."));
        }
        let frame = Frame::read(&mut self.stream, &mut self.body).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => {
                failed("the broker stopped before the command had finished")
            }
            ErrorKind::WouldBlock => failed(format!("the broker {NO_ANSWER}")),
            _ => failed(format!("cannot read the broker's answer: {error}")),
        })?;
        match frame {
            Frame::Done => return Ok(None),
            Frame::Failed(cause) => return Err(failed(cause)),
            Frame::Progress(line) => self.progress.show(line),
            _ => {}
        }
        Ok(Some(frame))
    }
}
