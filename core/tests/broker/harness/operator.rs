//! The operator, who gives a running broker commands.

use hikyaku_core::admin::{Command, Cursor, Error, Reply};
use hikyaku_core::{Input, Message};

use super::{Hub, Msg};

impl Hub {
    /// The reply that has come since the last was read.
    pub fn reply(&self) -> Option<Result<Reply, Error>> {
        self.node().replies.pop_front()
    }

    /// Gives the reply, unless that waits for a store that is being held.
    pub fn send_command(&self, command: Command) -> Option<Result<Reply, Error>> {
        self.input(Input::Command(0, command));
        self.reply()
    }

    #[track_caller]
    pub fn command(&self, command: Command) -> Result<Reply, Error> {
        self.send_command(command).expect("a reply")
    }

    /// All pages of a queue.
    #[track_caller]
    pub fn read_queue(&self, name: &str) -> Vec<Msg> {
        let (mut all, mut cursor) = (Vec::new(), Some(Cursor::default()));
        while let Some(from) = cursor {
            let reply = self.command(Command::Read { queue: name.into(), from });
            let Ok(Reply::Messages { messages, next, .. }) = reply else { panic!("{reply:?}") };
            for Message { topic, payload, .. } in messages.iter().map(|bytes| Message::decode(bytes).unwrap())
            {
                all.push(super::msg(str::from_utf8(topic).unwrap(), str::from_utf8(payload).unwrap()));
            }
            cursor = next;
        }
        all
    }
}
