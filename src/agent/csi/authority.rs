//! Lets the kubelet's plugin watcher reach a tonic server.
//!
//! The watcher sends the socket's path, percent-encoded, as HTTP/2's `:authority`. The h2 crate resets
//! such a request and has no setting to allow it, so the value is overwritten on its way in.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;

const PREFACE_BYTES: usize = 24;
const FRAME_HEAD_BYTES: usize = 9;
const HEADERS_FRAME: u8 = 1;
const PADDED_FLAG: u8 = 0x08;
const PRIORITY_FLAG: u8 = 0x20;
/// In HPACK's static table.
const AUTHORITY_INDEX: usize = 1;
const PIPE_BYTES: usize = 16 << 10;

/// The connection as the server should see it.
pub fn with_valid_authority(mut socket: UnixStream) -> DuplexStream {
    let (server_end, relay_end) = tokio::io::duplex(PIPE_BYTES);
    tokio::spawn(async move {
        let (mut from_server, to_server) = tokio::io::split(relay_end);
        let (from_client, mut to_client) = socket.split();
        tokio::select! {
            _ = relay_frames(from_client, to_server) => {}
            _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
        }
    });
    server_end
}

async fn relay_frames(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut preface = [0; PREFACE_BYTES];
    from.read_exact(&mut preface).await?;
    to.write_all(&preface).await?;
    loop {
        let mut head = [0; FRAME_HEAD_BYTES];
        from.read_exact(&mut head).await?;
        let [high, middle, low, frame_type, flags, ..] = head;
        let mut payload = vec![0; u32::from_be_bytes([0, high, middle, low]) as usize];
        from.read_exact(&mut payload).await?;
        if frame_type == HEADERS_FRAME {
            let start =
                usize::from(flags & PADDED_FLAG != 0) + 5 * usize::from(flags & PRIORITY_FLAG != 0);
            overwrite_authority(&mut payload, start);
        }
        to.write_all(&head).await?;
        to.write_all(&payload).await?;
    }
}

/// Walks the HPACK fields from `at`. The new value has the old one's encoded length, so no frame
/// changes its size, and the server's dynamic table keeps all that the client's does.
fn overwrite_authority(block: &mut [u8], mut at: usize) -> Option<()> {
    loop {
        let (prefix_bits, is_literal) = match *block.get(at)? {
            0x80.. => (7, false),
            0x40.. => (6, true),
            0x20.. => (5, false),
            _ => (4, true),
        };
        let name_index = read_integer(block, &mut at, prefix_bits)?;
        if !is_literal {
            continue;
        }
        if name_index == 0 {
            let name_len = read_integer(block, &mut at, 7)?;
            at += name_len;
        }
        let len_at = at;
        let len = read_integer(block, &mut at, 7)?;
        if name_index == AUTHORITY_INDEX {
            block.get_mut(at..at + len)?.fill(b'x');
            // The top bit would say that the value is Huffman-coded.
            block[len_at] &= 0x7f;
            return Some(());
        }
        at += len;
    }
}

fn read_integer(block: &[u8], at: &mut usize, prefix_bits: u32) -> Option<usize> {
    let mut next = || block.get(*at).map(|&byte| usize::from(byte)).inspect(|_| *at += 1);
    let mask = (1 << prefix_bits) - 1;
    let mut value = next()? & mask;
    if value < mask {
        return Some(value);
    }
    for shift in [0, 7, 14] {
        let byte = next()?;
        value += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A table size, two indexed fields, a path, a field with its name, the authority, and one more.
    fn block(authority: &[u8]) -> Vec<u8> {
        [b"\x3f\xe1\x1f\x83\x86\x45\x02/\x41\x00\x01\x41\x01\x41\x41", authority, b"\x5f\x01a"]
            .concat()
    }

    #[test]
    fn only_the_authority_changes() {
        let mut short = block(b"\x83%2F");
        overwrite_authority(&mut short, 0);
        assert_eq!(short, block(b"\x03xxx"));

        let mut long = block(&[&[0xff, 0x03][..], &[b'%'; 130]].concat());
        overwrite_authority(&mut long, 0);
        assert_eq!(long, block(&[&[0x7f, 0x03][..], &[b'x'; 130]].concat()));
    }

    #[test]
    fn a_block_that_is_cut_short_is_left_to_the_server() {
        let whole = block(b"\x83%2F");
        for len in 0..whole.len() - 3 {
            let mut cut = whole[..len].to_vec();
            assert_eq!(overwrite_authority(&mut cut, 0), None);
            assert_eq!(cut, whole[..len]);
        }
    }
}
