//! Backends. One answers each line or datagram with `NAME SOURCE PORT ` and the request.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, UdpSocket};
use std::{fmt, thread};

use socket2::{Domain, Socket, Type};

use crate::host::Servers;
use crate::{Dial, Host, Must, Protocol, Target};

/// Where pods, the gateway and the outside host answer from the start.
pub const ECHO_PORT: u16 = 8080;

/// What a backend said.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub backend: String,
    /// The client, as the backend saw it.
    pub source: SocketAddr,
    /// The port on which the backend listens.
    pub port: u16,
}

impl Answer {
    /// Splits a reply into the answer and the request that it echoes.
    pub fn parse(reply: &[u8]) -> Option<(Self, &str)> {
        let mut words = str::from_utf8(reply).ok()?.splitn(4, ' ');
        let answer = Self {
            backend: words.next()?.into(),
            source: words.next()?.parse().ok()?,
            port: words.next()?.parse().ok()?,
        };
        Some((answer, words.next()?))
    }

    /// What a backend sends for this request.
    pub fn reply(&self, request: &[u8]) -> Vec<u8> {
        [format!("{} {} {} ", self.backend, self.source, self.port).as_bytes(), request].concat()
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (port {}) answered and saw {}", self.backend, self.port, self.source)
    }
}

impl Dial {
    /// A socket of the right kind, in the calling thread's host.
    pub(crate) fn socket(self) -> io::Result<Socket> {
        let (kind, protocol) = match self.protocol {
            Protocol::Tcp => (Type::STREAM, socket2::Protocol::TCP),
            Protocol::Udp => (Type::DGRAM, socket2::Protocol::UDP),
            Protocol::Sctp => (Type::STREAM, socket2::Protocol::SCTP),
        };
        let socket = Socket::new(Domain::for_address(self.address), kind, Some(protocol))?;
        // With this option, two UDP sockets could be given the same ephemeral port.
        socket.set_reuse_address(kind == Type::STREAM)?;
        Ok(socket)
    }
}

impl Host {
    /// [`ECHO_PORT`] on the host's own addresses.
    pub fn echo(&self) -> Target {
        self.addresses.port(ECHO_PORT)
    }

    /// Answers on this port of the host's own addresses, over TCP and UDP.
    #[track_caller]
    pub fn serve(&self, port: u16) {
        self.serve_as(&self.name, self.addresses.port(port));
    }

    /// Answers under any name, on any of the host's addresses and protocols.
    #[track_caller]
    pub fn serve_as(&self, name: &str, target: impl Into<Target>) {
        for dial in target.into() {
            let socket = self.listen(dial);
            let (name, servers, port) = (name.into(), self.servers.clone(), dial.address.port());
            let socket = servers.add(socket);
            self.thread(move || match dial.protocol {
                Protocol::Udp => echo_datagrams(&socket, name, port),
                _ => echo_streams(&socket, name, port, &servers),
            });
        }
    }

    /// A bound, listening socket, for a server of the scenario's own.
    #[track_caller]
    pub fn listen(&self, dial: Dial) -> Socket {
        let socket = self.run(move || {
            let socket = dial.socket()?;
            crate::bind_patiently(|| socket.bind(&dial.address.into()))?;
            if dial.protocol != Protocol::Udp {
                socket.listen(4096)?;
            }
            io::Result::Ok(socket)
        });
        socket.must(format_args!("listening on {dial} in {}", self.name))
    }
}

fn echo_datagrams(socket: &Socket, backend: String, port: u16) -> io::Result<()> {
    let socket = UdpSocket::from(socket.try_clone()?);
    let mut request = vec![0; 1 << 16];
    // After a shutdown there is no sender, which `peek_sender` alone reports without a panic.
    while let Some(source) = socket2::SockRef::from(&socket).peek_sender()?.as_socket() {
        let length = socket.recv(&mut request)?;
        let answer = Answer { backend: backend.clone(), source, port };
        // A reply that cannot be sent is the client's to notice.
        let _ = socket.send_to(&answer.reply(&request[..length]), source);
    }
    Ok(())
}

fn echo_streams(socket: &Socket, backend: String, port: u16, servers: &Servers) -> io::Result<()> {
    loop {
        let (stream, peer) = socket.accept()?;
        let Some(source) = peer.as_socket() else { continue };
        let (stream, answer) =
            (servers.add(stream), Answer { backend: backend.clone(), source, port });
        thread::spawn(move || {
            let (mut reader, mut line) = (BufReader::new(&*stream), Vec::new());
            while reader.read_until(b'\n', &mut line)? > 0 {
                (&*stream).write_all(&answer.reply(&line))?;
                line.clear();
            }
            io::Result::Ok(())
        });
    }
}
