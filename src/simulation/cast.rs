//! Who takes part in a schedule. Any actor can be paused at any call, but a race that needs five
//! pauses in the right places would hardly ever come up, so each actor has likely stops too.

use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;

use super::bucket::Request;
use super::commands::{Command, REFS, TREE_COUNT, Target};

const DAY: Duration = Duration::from_secs(24 * 3600);
const COLLECT_ALL: Command = Command::Collect(Duration::ZERO);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Theme {
    /// Three writers, two readers and two collectors, doing anything.
    Crowd,
    /// A writer reuses garbage while it is being collected.
    Reuse,
    /// A writer seals an entry that collectors take for abandoned.
    Sealing,
    /// A reader's artifact is replaced, removed or repacked.
    Reading,
}

pub const THEMES: [Theme; 4] = [Theme::Crowd, Theme::Reuse, Theme::Sealing, Theme::Reading];

/// A verb, and text that the key holds.
pub type Calls = (&'static str, &'static str);

#[derive(Clone, Copy, Debug)]
pub enum Stop {
    Before(Calls),
    After(Calls),
}

pub fn is_one_of((verb, part): Calls, request: &Request) -> bool {
    let (its_verb, key) = request.verb_and_key();
    its_verb == verb && key.contains(part)
}

const BEFORE_ENTRY: Stop = Stop::Before(("put", ".entry"));
const BEFORE_SEAL: Stop = Stop::Before(("put", ".seal"));
const AFTER_SEAL: Stop = Stop::After(("put", ".seal"));
const BEFORE_RECORD: Stop = Stop::Before(("put", "records/"));
const BEFORE_MARK: Stop = Stop::Before(("put", "marks/"));
const BEFORE_LISTING_RECORDS: Stop = Stop::Before(("list", "records/"));
const BEFORE_DELETING_ENTRY: Stop = Stop::Before(("delete", ".entry"));
const BEFORE_DELETING_RECORD: Stop = Stop::Before(("delete", "records/"));
const BEFORE_DELETING_PACK: Stop = Stop::Before(("delete", "packs/"));
const BEFORE_READING_PACK: Stop = Stop::Before(("get", "packs/"));
const WHILE_LISTING_REFS: Stop = Stop::After(("list", "refs/"));

const WRITER_STOPS: &[Stop] = &[BEFORE_RECORD, BEFORE_ENTRY, BEFORE_SEAL, AFTER_SEAL];
const READER_STOPS: &[Stop] = &[WHILE_LISTING_REFS, BEFORE_LISTING_RECORDS, BEFORE_READING_PACK];
const COLLECTOR_STOPS: &[Stop] = &[
    WHILE_LISTING_REFS,
    BEFORE_LISTING_RECORDS,
    BEFORE_RECORD,
    BEFORE_MARK,
    BEFORE_DELETING_ENTRY,
    BEFORE_DELETING_RECORD,
    BEFORE_DELETING_PACK,
];

/// Runs its commands one after another, each as a process of its own.
#[derive(Debug)]
pub struct Actor {
    pub commands: Vec<Command>,
    pub stops: Vec<Stop>,
    /// Without a lease, an actor is as exposed as one that was paused until its lease expired.
    pub may_lease: bool,
}

pub fn pick<T: Copy>(random: &mut StdRng, choices: &[T]) -> T {
    choices[random.random_range(0..choices.len())]
}

/// The actors, and the number of the store that they start from.
pub fn cast(theme: Theme, random: &mut StdRng) -> (Vec<Actor>, usize) {
    let actor = |random: &mut StdRng, commands, stops: &[Stop], stop_share, lease_share| Actor {
        commands,
        stops: stops.iter().copied().filter(|_| random.random_bool(stop_share)).collect(),
        may_lease: random.random_bool(lease_share),
    };
    let mut actors = Vec::new();
    let mut start = random.random_range(0..2);
    match theme {
        Theme::Crowd => {
            let writers = [(any_write as fn(&mut StdRng) -> Command, WRITER_STOPS, 0.4); 3];
            let readers = [(any_read as _, READER_STOPS, 0.9); 2];
            let collectors = [(any_collection as _, COLLECTOR_STOPS, 0.7); 2];
            for (any, stops, lease_share) in [&writers[..], &readers, &collectors].concat() {
                let commands = (0..random.random_range(1..3)).map(|_| any(random)).collect();
                actors.push(actor(random, commands, stops, 0.4, lease_share));
            }
        }
        Theme::Reuse => {
            let tag = Command::Tag(Target::Tree(2), "c");
            let write =
                pick(random, &[Command::Push(2, Some("c")), tag, tag, Command::CopyIn("a")]);
            let stops = [BEFORE_RECORD, BEFORE_ENTRY, BEFORE_SEAL];
            actors.push(actor(random, vec![write], &stops, 0.4, 0.2));
            let stops = [BEFORE_MARK, BEFORE_DELETING_RECORD, BEFORE_DELETING_PACK];
            actors.push(actor(random, vec![COLLECT_ALL], &stops, 0.6, 0.5));
            let second = any_collection(random);
            actors.push(actor(random, vec![second], &stops, 0.2, 0.5));
        }
        Theme::Sealing => {
            start = 0;
            let push = Command::Push(3, Some("a"));
            let write = pick(random, &[push, push, push, Command::Remove("a")]);
            actors.push(actor(random, vec![write], &[BEFORE_SEAL, AFTER_SEAL], 0.9, 0.0));
            for _ in 0..2 {
                let mut collector = actor(random, vec![COLLECT_ALL], &[BEFORE_MARK], 0.3, 0.5);
                collector.stops.push(BEFORE_DELETING_ENTRY);
                actors.push(collector);
            }
            if random.random_bool(0.6) {
                let read = Command::Prepare(Target::Ref("a"));
                actors.push(actor(random, vec![read], READER_STOPS, 0.5, 1.0));
            }
        }
        Theme::Reading => {
            let (read, name) = (any_read(random), pick(random, &["a", "b"]));
            let read = pick(random, &[read, Command::Prepare(Target::Ref(name))]);
            actors.push(actor(random, vec![read], READER_STOPS, 0.7, 1.0));
            let write = pick(random, &[Command::Remove(name), Command::Push(3, Some(name))]);
            actors.push(actor(random, vec![write], &[BEFORE_SEAL], 0.6, 0.3));
            actors.push(actor(random, vec![COLLECT_ALL; 2], COLLECTOR_STOPS, 0.15, 0.5));
        }
    }
    (actors, start)
}

fn any_target(random: &mut StdRng) -> Target {
    let (name, tree) = (pick(random, &REFS), random.random_range(0..TREE_COUNT));
    pick(random, &[Target::Ref(name), Target::Tree(tree)])
}

fn any_write(random: &mut StdRng) -> Command {
    let (name, tree) = (pick(random, &REFS), random.random_range(0..TREE_COUNT));
    match random.random_range(0..10) {
        0..4 => Command::Push(tree, Some(name)),
        4 => Command::Push(tree, None),
        5..7 => Command::Tag(any_target(random), name),
        7..9 => Command::Remove(name),
        _ => Command::CopyIn(name),
    }
}

fn any_read(random: &mut StdRng) -> Command {
    let target = if random.random_bool(0.25) { Target::Everything } else { any_target(random) };
    if random.random_bool(0.2) { Command::CopyOut(target) } else { Command::Prepare(target) }
}

fn any_collection(random: &mut StdRng) -> Command {
    let minute = Duration::from_secs(60);
    Command::Collect(pick(random, &[Duration::ZERO, Duration::ZERO, Duration::ZERO, minute, DAY]))
}
