//! What the kubeadm cluster's pods run: an echo backend, and clients that print one line for each request, up to the first that fails.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Result, bail};
use sluice_tests::{Answer, Connection, Dial, Options, Protocol};

const USAGE: &str = "usage: workload serve PORT... | resolve NAME \
    | tcp|udp|held HOST:PORT COUNT PAUSE_MS TIMEOUT_MS";

/// A UDP socket that gets an earlier one's port continues that one's flow, under any proxy, until the flow's backend has
/// gone. So that every flow is new, the last sockets stay open for longer than the UDP timeout.
#[derive(Default)]
struct UsedPorts(VecDeque<OwnedFd>);

impl UsedPorts {
    /// A minute's worth, at ten requests a second.
    const MOST: usize = 600;

    fn keep(&mut self, socket: &impl AsFd) -> io::Result<()> {
        self.0.truncate(Self::MOST - 1);
        self.0.push_front(socket.as_fd().try_clone_to_owned()?);
        Ok(())
    }
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["serve", ref ports @ ..] => {
            for port in ports {
                serve(port.parse()?)?;
            }
            // Process 1 ignores SIGTERM, so a deleted pod serves until its grace period ends.
            loop {
                thread::park();
            }
        }
        ["resolve", name] => (name, 0).to_socket_addrs()?.for_each(|it| println!("{}", it.ip())),
        [kind @ ("tcp" | "udp" | "held"), target, count, pause, timeout] => {
            let protocol = if kind == "udp" { Protocol::Udp } else { Protocol::Tcp };
            let timeout = Duration::from_millis(timeout.parse()?);
            let (mut flow, mut used) = (None, UsedPorts::default());
            for _ in 0..count.parse()? {
                match ask(&mut flow, &mut used, protocol, target, timeout) {
                    Ok(answer) => println!("{} {} {}", answer.backend, answer.source, answer.port),
                    Err(error) => {
                        println!("failed {:?}: {error}", error.kind());
                        break;
                    }
                }
                flow = flow.filter(|_| kind == "held");
                thread::sleep(Duration::from_millis(pause.parse()?));
            }
        }
        _ => bail!(USAGE),
    }
    Ok(())
}

/// Without a flow, this looks the name up and opens one.
fn ask(
    flow: &mut Option<Connection>,
    used: &mut UsedPorts,
    protocol: Protocol,
    target: &str,
    timeout: Duration,
) -> io::Result<Answer> {
    if let Some(flow) = flow {
        return flow.ask();
    }
    let address = match target.split_once(".:") {
        Some((name, port)) => {
            (look_up(name, used, timeout)?, port.parse().map_err(io::Error::other)?).into()
        }
        None => target.to_socket_addrs()?.next().ok_or(io::ErrorKind::NotFound)?,
    };
    let options = Options { timeout, ..Options::default() };
    let flow = flow.insert(Connection::open(Dial { protocol, address }, options)?);
    if protocol == Protocol::Udp {
        used.keep(flow.socket())?;
    }
    flow.ask()
}

/// The IPv4 address of a full name. The C library would close its socket, and so free the port.
fn look_up(name: &str, used: &mut UsedPorts, timeout: Duration) -> io::Result<Ipv4Addr> {
    const ONE_QUESTION: [u8; 12] = [0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    const ROOT_A_IN: [u8; 5] = [0, 0, 1, 0, 1];
    let labels =
        name.split('.').flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()));
    let query = Vec::from_iter(ONE_QUESTION.into_iter().chain(labels).chain(ROOT_A_IN));
    let settings = fs::read_to_string("/etc/resolv.conf")?;
    let server = settings.lines().find_map(|line| line.strip_prefix("nameserver "));
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    used.keep(&socket)?;
    socket.set_read_timeout(Some(timeout))?;
    socket.connect((server.ok_or(io::ErrorKind::NotFound)?, 53))?;
    socket.send(&query)?;
    let mut reply = [0; 512];
    let length = socket.recv(&mut reply)?;
    match reply[..length] {
        // One answer, and no record after it.
        [_, _, _, _, 0, 1, 0, 1, 0, 0, 0, 0, .., a, b, c, d] => Ok(Ipv4Addr::new(a, b, c, d)),
        _ => Err(io::Error::other(format!("{name} has no single address"))),
    }
}

fn serve(port: u16) -> io::Result<()> {
    let name: &str = fs::read_to_string("/proc/sys/kernel/hostname")?.leak().trim();
    let reply = move |client: SocketAddr, request: &[u8]| {
        let source = SocketAddr::new(client.ip().to_canonical(), client.port());
        Answer { backend: name.into(), source, port }.reply(request)
    };
    let udp = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port))?;
    let tcp = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))?;
    thread::spawn(move || {
        let mut request = [0; 2048];
        while let Ok((length, client)) = udp.recv_from(&mut request) {
            let _ = udp.send_to(&reply(client, &request[..length]), client);
        }
    });
    thread::spawn(move || {
        for stream in tcp.incoming().flatten() {
            thread::spawn(move || {
                let client = stream.peer_addr()?;
                BufReader::new(&stream).lines().try_for_each(|line| {
                    (&stream).write_all(&reply(client, (line? + "\n").as_bytes()))
                })
            });
        }
    });
    Ok(())
}
