//! Producer processes fill a queue with batches. The first worker takes them out, and moves them to
//! the GPU of the last: `mpirun -n 2 target/release/examples/loader`

use std::process::{Child, Command, ExitCode};
use std::time::{Duration, Instant};

use clap::Parser;
use rankwire::bytemuck::{cast_slice, cast_slice_mut};
use rankwire::gpu::{DeviceBuffer, DevicePool, PoolConfig};
use rankwire::queue::{Queue, QueueConfig};
use rankwire::{BoxError, Buffer, Config, ErrorKind, State, Worker};

/// How many batches the queue holds, and each pool.
const DEPTH: usize = 4;

/// Moves batches from producer processes, through a shared-memory queue, into another rank's GPU.
/// Without a GPU it uses host memory. Without mpirun, two threads stand for the two ranks.
#[derive(Parser)]
struct Options {
    /// How many processes make batches
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=1024))]
    producers: u32,

    /// How many batches they make together
    #[arg(long, default_value_t = 32)]
    batches: u32,

    /// The size of a batch, in KiB
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..))]
    kib: u32,

    /// Be a producer: the queue's token, and the number of the first batch
    #[arg(long, hide = true, num_args = 2)]
    produce: Vec<String>,
}

impl Options {
    fn batch_bytes(&self) -> usize {
        self.kib as usize * 1024
    }
}

/// A batch starts with its number, from which the rest follows.
fn sample(batch: u32, index: usize) -> u32 {
    batch.wrapping_add((index as u32).wrapping_mul(2_654_435_761))
}

fn produce(options: &Options, token: &str, first: u32) -> Result<(), BoxError> {
    let queue = Queue::attach(token)?;
    let consumer = std::os::unix::process::parent_id();
    for batch in (first..options.batches).step_by(options.producers as usize) {
        let mut room = loop {
            match queue.reserve_timeout(options.batch_bytes(), Duration::from_secs(1)) {
                Err(error)
                    if error.kind() == ErrorKind::Timeout
                        && consumer == std::os::unix::process::parent_id() => {}
                room => break room?,
            }
        };
        for (index, word) in cast_slice_mut(&mut room).iter_mut().enumerate() {
            *word = sample(batch, index);
        }
        room.commit();
    }
    Ok(())
}

/// The numbers of the batches that arrived intact.
type Intact = Vec<u32>;

fn check(intact: &mut Intact, words: &[u32]) {
    if words.iter().enumerate().all(|(index, &word)| word == sample(words[0], index)) {
        intact.push(words[0]);
    }
}

/// A trainer would launch its kernels here, with `batch.read_on(&stream, ...)`.
fn train_on_gpu(_: &Worker, intact: &mut Intact, batch: DeviceBuffer) {
    check(intact, &batch.download().expect("the GPU works"));
}

fn train_on_host(_: &Worker, intact: &mut Intact, batch: Buffer<u32>) {
    check(intact, &batch);
}

fn consume(
    w: &Worker,
    options: &Options,
    pool: Option<&DevicePool>,
    intact: State<Intact>,
) -> Result<(), BoxError> {
    let (bytes, trainer) = (options.batch_bytes(), w.size() - 1);
    let queue = Queue::create(QueueConfig::new(DEPTH * bytes).largest(bytes))?;
    let _pinned = pool.map(|pool| queue.pin(pool.gpu())).transpose()?;
    let start = |first: u32| {
        Command::new(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .args(["--produce", queue.token(), &first.to_string()])
            .spawn()
    };
    let mut producers: Vec<Child> = (0..options.producers).map(start).collect::<Result<_, _>>()?;

    for _ in 0..options.batches {
        let batch = loop {
            match queue.receive_timeout(Duration::from_millis(100)) {
                Err(error) if error.kind() == ErrorKind::Timeout => {}
                batch => break batch?,
            }
            for producer in &mut producers {
                if let Some(status) = producer.try_wait()?.filter(|status| !status.success()) {
                    return Err(format!("a producer ended with {status}").into());
                }
            }
        };
        // Both ways wait while the trainer is behind. The queue then fills, and the producers wait.
        if let Some(pool) = pool {
            let mut buffer = w.take_from(pool)?;
            buffer.upload(&batch)?;
            intact.send(w, trainer, train_on_gpu, buffer);
        } else {
            intact.send(w, trainer, train_on_host, w.buffer_from(cast_slice(&batch))?);
        }
    }
    producers.iter_mut().try_for_each(|producer| producer.wait().map(drop))?;
    Ok(())
}

fn load(w: &Worker, options: &Options) -> Result<(), BoxError> {
    let pool = w.device_pool(PoolConfig::new(options.batch_bytes()).most(DEPTH));
    let excuse = pool.as_ref().err().map(ToString::to_string);
    let excuse = w.all_reduce(excuse, Option::or)?;
    if let (0, Some(excuse)) = (w.id(), &excuse) {
        println!("using host memory, since {excuse}");
    }
    let pool = pool.ok().filter(|_| excuse.is_none());

    let (intact, start) = (w.state(Intact::new())?, Instant::now());
    if w.id() == 0 {
        consume(w, options, pool.as_ref(), intact)?;
    }
    let mut intact = intact.into_inner(w)?;
    if w.id() == w.size() - 1 {
        intact.sort_unstable();
        if !intact.iter().copied().eq(0..options.batches) {
            return Err(format!(
                "of {} batches, these arrived intact: {intact:?}",
                options.batches
            )
            .into());
        }
        let place = pool.map_or("host memory".to_owned(), |pool| format!("{:?}", pool.gpu()));
        println!(
            "{} batches of {} KiB arrived intact in {place} of rank {}, in {:.2?}",
            options.batches,
            options.kib,
            w.rank(),
            start.elapsed()
        );
    }
    Ok(())
}

fn run(options: &Options) -> Result<(), BoxError> {
    if let [token, first] = &options.produce[..] {
        return produce(options, token, first.parse()?);
    }
    // Unpinned, since the producers would inherit the CPUs of the worker that starts them.
    rankwire::run(Config::new().workers(2).pin(false), |w| load(w, options))?;
    Ok(())
}

fn main() -> ExitCode {
    if let Err(error) = run(&Options::parse()) {
        eprintln!("loader: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
