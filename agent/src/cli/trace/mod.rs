//! `sluice trace`: the programs' translations and drops, live.
//!
//! Tracing is on for as long as this command renews its lease. One thread renews it and another prints, so a slow
//! reader costs records, which are counted, and never the lease or the answer to Ctrl-C.

pub mod line;

use std::{
    fs::{File, TryLockError},
    io::{self, BufWriter, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signalfd::SignalFd;
use sluice_ebpf::{Event, Port, TraceFilter, TraceRecord};

use self::line::{Line, boot_time};
use super::{
    common::Common,
    filter::{Filter, service_ports},
    output::{write_aligned, write_json},
    signals::{is_readable, stop_signals},
    state::State,
};
use crate::{
    config::parse,
    dataplane::{Ring, flows::monotonic},
};

/// How long tracing outlasts a tracer that was killed.
const LEASE: Duration = Duration::from_secs(3);
/// How often the lease is renewed.
const TURN: Duration = Duration::from_millis(100);
/// How long the last records may take to print.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// Enough for IPv4. A wider cell widens its column from then on.
const WIDTHS: [usize; 9] = [15, 11, 11, 23, 5, 21, 21, 26, 0];

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Only this Service
    #[arg(long, value_name = "NAMESPACE/NAME")]
    service: Option<String>,
    #[command(flatten)]
    filter: Filter,
    /// Only what is dropped or refused
    #[arg(long)]
    drops: bool,
    /// Stop after this many records
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this long, as in 30s
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    common: Common,
}

struct Tracer {
    args: Args,
    state: State,
    printed: AtomicU64,
    is_over: AtomicBool,
}

pub fn run(args: Args) -> Result<()> {
    let state = State::open(&args.common)?;
    let filter = kernel_filter(&args, &state)?;
    let _turn = take_turn(&state)?;
    let signals = stop_signals()?;

    state.maps.trace_filter.put(&0, &filter)?;
    let mut buffer = Ring::open(&state.maps.trace)?;
    // An earlier tracer may have left some.
    while buffer.pop().is_some() {}
    let lost_before = state.maps.count(Event::TraceLost)?;
    let tracer = Arc::new(Tracer { args, state, printed: 0.into(), is_over: false.into() });
    let printer = thread::spawn({
        let tracer = tracer.clone();
        move || tracer.print(buffer)
    });

    let leased = tracer.lease(filter, &signals, || printer.is_finished());
    tracer.state.maps.trace_filter.put(&0, &TraceFilter::default())?;
    tracer.is_over.store(true, Relaxed);
    let deadline = Instant::now() + LAST_WORDS;
    while !printer.is_finished() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(5));
    }
    let lost = tracer.state.maps.count(Event::TraceLost)?.wrapping_sub(lost_before);
    let _ = writeln!(io::stderr(), "{} records, {lost} lost", tracer.printed.load(Relaxed));
    leased?;
    if printer.is_finished()
        && let Ok(printed) = printer.join()
    {
        printed?;
    }
    Ok(())
}

fn kernel_filter(args: &Args, state: &State) -> Result<TraceFilter> {
    let mut filter = TraceFilter {
        addr: args.filter.address.map(Into::into).unwrap_or_default(),
        port: Port::new(args.filter.port.unwrap_or(0)),
        proto: args.filter.protocol.map(Into::into).unwrap_or_default(),
        drops_only: args.drops.into(),
        ..TraceFilter::default()
    };
    if let Some(service) = &args.service {
        let ports = service_ports(state, service)?;
        ensure!(
            ports.len() <= TraceFilter::SERVICE_PORTS,
            "{service} has {} ports, counting both families, and a trace can follow {}; name one, as in \
             NAMESPACE/NAME:PORT",
            ports.len(),
            TraceFilter::SERVICE_PORTS
        );
        filter.service[..ports.len()].copy_from_slice(&ports);
    }
    Ok(filter)
}

/// There is one filter and one buffer. The kernel releases the lock however the tracer ends.
pub fn take_turn(state: &State) -> Result<File> {
    let dir = File::open(state.pins.maps())?;
    match dir.try_lock() {
        Ok(()) => Ok(dir),
        Err(TryLockError::WouldBlock) => {
            bail!("another `sluice trace` is running on this node; stop it first")
        }
        Err(TryLockError::Error(error)) => Err(error).context("cannot lock the trace buffer"),
    }
}

impl Tracer {
    fn lease(
        &self,
        mut filter: TraceFilter,
        signals: &SignalFd,
        is_done: impl Fn() -> bool,
    ) -> io::Result<()> {
        let mut renew = || {
            filter.until = (monotonic()? + LEASE).as_nanos() as u64;
            self.state.maps.trace_filter.put(&0, &filter)
        };
        renew()?;
        let _ = writeln!(io::stderr(), "tracing; Ctrl-C stops");
        let started = Instant::now();
        while !is_readable(signals, TURN)?
            && !is_done()
            && self.args.duration.is_none_or(|duration| started.elapsed() < duration)
        {
            renew()?;
        }
        Ok(())
    }

    fn print(&self, mut buffer: Ring<TraceRecord>) -> io::Result<()> {
        let (mut out, mut widths) = (BufWriter::new(io::stdout()), WIDTHS.to_vec());
        let boot = boot_time()?;
        let mut titles = (!self.args.common.json).then(|| Line::TITLES.map(String::from).to_vec());
        loop {
            let is_over = self.is_over.load(Relaxed);
            while let Some(record) = buffer.pop() {
                let Some(line) = Line::new(&self.state, &record, boot) else { continue };
                if self.args.common.json {
                    write_json(&mut out, &line)?;
                } else {
                    let lines = Vec::from_iter(titles.take().into_iter().chain([line.cells()]));
                    write_aligned(&mut out, &lines, &mut widths)?;
                }
                if Some(self.printed.fetch_add(1, Relaxed) + 1) == self.args.count {
                    return out.flush();
                }
            }
            out.flush()?;
            if is_over {
                return Ok(());
            }
            is_readable(&buffer, TURN)?;
        }
    }
}
