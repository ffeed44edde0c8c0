//! The header of the receipt beside a destination. The tree's record follows it.

use super::wire::{Magic, Reader, Writer};
use crate::digest::Digest;
use crate::error::Result;

const MAGIC: Magic = b"ONGGIRCT";
pub const HEADER_BYTES: usize = 84;

/// Tells a folder from one that was made later under its name, and perhaps with its inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub inode: u64,
    pub clock: Clock,
    pub seconds: i64,
    pub nanoseconds: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    Birth = 0,
    /// For filesystems without birth times. It also moves when the folder gains or loses an
    /// entry, which errs on the safe side: the folder is no longer taken for ours.
    Modified = 1,
}

pub fn encode_header(identity: Identity, digest: Digest) -> Vec<u8> {
    let mut header = Vec::new();
    header.put_preamble(MAGIC);
    header.extend(identity.inode.to_le_bytes());
    header.put_u32(identity.clock as u32);
    header.extend(identity.seconds.to_le_bytes());
    header.put_u32(identity.nanoseconds);
    header.extend(digest.0);
    header.put_checksum();
    header
}

pub fn decode_header(header: &[u8]) -> Result<(Identity, Digest)> {
    let mut reader = Reader::checked(header, "receipt")?;
    reader.preamble(MAGIC)?;
    let (inode, clock) = (u64::from_le_bytes(reader.array()?), reader.u32()?);
    reader.ensure(clock <= Clock::Modified as u32)?;
    let clock = if clock == Clock::Birth as u32 { Clock::Birth } else { Clock::Modified };
    let (seconds, nanoseconds) = (i64::from_le_bytes(reader.array()?), reader.u32()?);
    Ok((Identity { inode, clock, seconds, nanoseconds }, Digest(reader.array()?)))
}
