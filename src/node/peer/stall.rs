//! Cutting off a client that has stopped reading, when others need its place.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

const LONGEST_STALL: Duration = Duration::from_secs(3);
const RECHECK: Duration = Duration::from_millis(250);
/// With so little unsent data in the kernel, writes succeed often enough to tell a slow reader from
/// a stopped one, and a stopped one pins little memory.
const MOST_UNSENT_BYTES: libc::c_int = 256 << 10;

/// A client's socket, on which a write fails once it has waited too long while `is_crowded`. On a
/// server with room to spare, a client may pause for its own disk.
pub struct StallGuard<F> {
    socket: TcpStream,
    is_crowded: F,
    stall: Option<Pin<Box<Sleep>>>,
}

impl<F: Fn() -> bool + Unpin> StallGuard<F> {
    pub fn new(socket: TcpStream, is_crowded: F) -> Self {
        let (most, len) = (MOST_UNSENT_BYTES, size_of::<libc::c_int>() as libc::socklen_t);
        let (level, option) = (libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT);
        // SAFETY: the value outlives the call, and `len` is its size.
        unsafe {
            libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const most).cast(), len)
        };
        Self { socket, is_crowded, stall: None }
    }

    fn watch(
        &mut self,
        cx: &mut Context<'_>,
        write: Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        if write.is_ready() {
            self.stall = None;
            return write;
        }
        let stall = self.stall.get_or_insert_with(|| Box::pin(sleep(LONGEST_STALL)));
        while stall.as_mut().poll(cx).is_ready() {
            if (self.is_crowded)() {
                // Or the kernel would go on holding what the client does not take.
                let _ = self.socket.set_zero_linger();
                return Poll::Ready(Err(ErrorKind::TimedOut.into()));
            }
            stall.as_mut().reset(Instant::now() + RECHECK);
        }
        Poll::Pending
    }
}

impl<F: Unpin> AsyncRead for StallGuard<F> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(cx, buf)
    }
}

impl<F: Fn() -> bool + Unpin> AsyncWrite for StallGuard<F> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.socket).poll_write_vectored(cx, bufs);
        self.watch(cx, write)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
