//! An operator, who gives a broker commands at random moments of the storm.

use std::collections::BTreeSet;

use hikyaku_core::admin::{Command, Cursor, DEAD_LETTERS, Error, Reply};
use hikyaku_core::{Arrival, Message};

use crate::checker::Checker;
use crate::env::{Env, Phase};
use crate::marks::Mark;
use crate::plan::Site;
use crate::process::Process;

/// Lives as long as one broker's process, since a cursor means nothing after a restart.
#[derive(Default)]
pub struct Operator {
    /// The command whose reply has not come.
    asked: Option<Command>,
    /// The next page, which is asked for after a while.
    next: Option<Command>,
    /// The messages of the listing that is under way, and how many dead letters had been made when it began.
    listed: Vec<Vec<u8>>,
    dead_letters_before: u64,
}

fn count_dead_letters(process: &Process) -> u64 {
    process.broker.status().counters.dead_letters
}

impl Operator {
    pub fn step(&mut self, process: &mut Process, site: &Site, checker: &mut Checker, env: &mut Env) {
        let mut command = None;
        if let Some(reply) = process.replies.pop() {
            let asked = self.asked.take().expect("one reply for each command");
            command = self.read_reply(asked, reply, process, checker, env);
        } else if self.asked.is_some() || env.phase != Phase::Storm {
        } else if self.next.is_some() {
            command = self.next.take_if(|_| env.dice.one_in(3));
        } else if env.dice.one_in(site.command_odds) {
            (self.listed, self.dead_letters_before) = (Vec::new(), count_dead_letters(process));
            command = Some(draw(site, checker, env));
        }
        let Some(command) = command.filter(|_| env.phase == Phase::Storm) else { return };
        env.note(format_args!("*** {command:?}"));
        checker.commanded(&command);
        self.asked = Some(command.clone());
        process.command(command);
    }

    /// Returns a command that must follow at once.
    fn read_reply(
        &mut self,
        asked: Command,
        reply: Result<Reply, Error>,
        process: &Process,
        checker: &mut Checker,
        env: &mut Env,
    ) -> Option<Command> {
        match (asked, reply.ok()?) {
            (Command::Read { queue, .. }, Reply::Messages { messages, next, .. }) => {
                self.listed.extend(messages);
                if let Some(from) = next {
                    self.next = Some(Command::Read { queue, from });
                    return None;
                }
                let listed: Vec<_> =
                    self.listed.iter().map(|it| Message::decode(it).expect("a message")).collect();
                checker.listed(&queue, &listed);
                let arrivals: BTreeSet<Arrival> = listed.iter().map(|message| message.arrival).collect();
                assert!(
                    queue != DEAD_LETTERS || arrivals.len() == listed.len(),
                    "a dead letter was listed twice"
                );
                // The checker has to know every letter that the next command can take.
                if queue == DEAD_LETTERS && count_dead_letters(process) == self.dead_letters_before {
                    return Some(choose_letters(&listed, checker, env));
                }
            }
            (Command::ReplayDeadLetters { source, .. }, Reply::DeadLetters(progress)) => {
                env.marks.count(Mark::Replayed, progress.done);
                env.marks.count(Mark::ReplayFoundFull, progress.full.is_some().into());
                let next = progress.next.filter(|_| !env.dice.one_in(20));
                self.next = next.map(|from| Command::ReplayDeadLetters { source, from });
            }
            (Command::PurgeDeadLetters { source, .. }, Reply::DeadLetters(progress)) => {
                self.next = progress.next.map(|from| Command::PurgeDeadLetters { source, from });
            }
            (Command::Purge { .. }, Reply::Purged { deleted, .. }) => env.marks.count(Mark::Purged, deleted),
            (_, Reply::Deleted { .. }) => env.marks.hit(Mark::ClientDeleted),
            _ => {}
        }
        None
    }
}

fn draw(site: &Site, checker: &Checker, env: &mut Env) -> Command {
    let (dice, from) = (&mut env.dice, Cursor::default());
    let clients: Vec<_> = checker.client_ids().chain(["nobody"]).collect();
    let client = dice.pick(&clients).to_owned();
    let group = site.groups[dice.below(site.groups.len())].shared_filter();
    let queue = dice.pick(&[&*client, &group, "up"]).to_owned();
    match dice.below(20) {
        0 => Command::Purge { queue },
        1 => Command::DeleteClient(client),
        2 => Command::DisconnectClient(client),
        3 => Command::ShowClient(client),
        4 => Command::ListClients { from },
        5 => Command::RetryBridge("up".into()),
        6 => Command::ResyncBridge("up".into()),
        7 => Command::Sync,
        8..=10 => Command::Read { queue, from },
        _ => Command::Read { queue: DEAD_LETTERS.into(), from },
    }
}

/// Replays or purges all the dead letters that were listed, or those of one source.
fn choose_letters(listed: &[Message<'_>], checker: &mut Checker, env: &mut Env) -> Command {
    let source = env.dice.maybe(2, &["g0", "g1", "$bridge/up"]);
    let prefix = source.map_or("$dead/".into(), |source| format!("$dead/{source}/"));
    let chosen = listed.iter().filter(|letter| letter.topic.starts_with(prefix.as_bytes()));
    let (source, from) = (source.map(Into::into), Cursor::default());
    if env.dice.one_in(8) {
        chosen.for_each(|letter| checker.may_purge(letter));
        Command::PurgeDeadLetters { source, from }
    } else {
        chosen.for_each(|letter| checker.may_replay(letter));
        Command::ReplayDeadLetters { source, from }
    }
}
