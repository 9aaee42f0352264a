//! What the kubeadm cluster's pods run: an echo backend, and clients that print one line for each request, up to the first that fails.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Result, bail};
use sluice_tests::{Answer, Connection, Dial, Options, Protocol};

const USAGE: &str = "usage: workload serve PORT... | resolve NAME \
    | tcp|udp|held HOST:PORT COUNT PAUSE_MS TIMEOUT_MS";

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
            let mut flow = None;
            for _ in 0..count.parse()? {
                match ask(&mut flow, protocol, target, timeout) {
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
    protocol: Protocol,
    target: &str,
    timeout: Duration,
) -> io::Result<Answer> {
    if let Some(flow) = flow {
        return flow.ask();
    }
    let address = target.to_socket_addrs()?.next().ok_or(io::ErrorKind::NotFound)?;
    let options = Options { timeout, ..Options::default() };
    flow.insert(Connection::open(Dial { protocol, address }, options)?).ask()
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
