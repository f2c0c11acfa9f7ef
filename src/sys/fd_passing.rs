//! Hands a descriptor to the other ranks of a host, over a socket that leaves no file behind.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

// No socket here blocks: the ranks take turns, with an agreement between the steps.
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The listening end, which sends the descriptor.
pub(crate) struct FdSender(OwnedFd);

/// The connecting end, which receives the descriptor.
pub(crate) struct FdReceiver(OwnedFd);

impl FdSender {
    pub fn listen(name: &str) -> io::Result<Self> {
        let socket = socket()?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        net::listen(&socket, i32::MAX)?;
        Ok(Self(socket))
    }

    /// Sends `file` to every process of this user that has connected.
    pub fn give(self, file: BorrowedFd<'_>) -> io::Result<()> {
        loop {
            let peer = match net::accept_with(&self.0, FLAGS) {
                Err(Errno::AGAIN) => return Ok(()),
                peer => peer?,
            };
            if is_same_user(&peer)? {
                let files = [file];
                let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
                let mut control = SendAncillaryBuffer::new(&mut space);
                control.push(SendAncillaryMessage::ScmRights(&files));
                net::sendmsg(&peer, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
            }
        }
    }
}

impl FdReceiver {
    pub fn connect(name: &str) -> io::Result<Self> {
        let socket = socket()?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        if !is_same_user(&socket)? {
            return Err(io::Error::other("the other rank runs as a different user"));
        }
        Ok(Self(socket))
    }

    pub fn take(self) -> io::Result<OwnedFd> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut byte = [0];
        net::recvmsg(
            &self.0,
            &mut [IoSliceMut::new(&mut byte)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        file.ok_or_else(|| {
            io::Error::other("no descriptor came: is the limit on open files reached?")
        })
    }
}

fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?)
}

fn is_same_user(socket: impl AsFd) -> io::Result<bool> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let socket = std::os::fd::AsRawFd::as_raw_fd(&socket.as_fd());
    // This avoids rustix's call, whose type cannot hold the pid 0 of a peer in another pid
    // namespace.
    // SAFETY: `peer` is a `ucred` of the stated length, which is what SO_PEERCRED writes.
    let status = unsafe {
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        )
    };
    if status != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(peer.uid == rustix::process::geteuid().as_raw())
}
