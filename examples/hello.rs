//! A first program: `mpirun -n 2 target/release/examples/hello`

use rankwire::Config;

fn main() -> rankwire::Result<()> {
    // The body runs on every worker of every rank.
    rankwire::run(Config::new(), |w| {
        let next = (w.id() + 1) % w.size();

        // A call with a typed reply. A handler is a closure without captures, or a fn.
        let sum = w.call(next, |_, (a, b): (u64, u64)| a + b, (1, 2)).wait()?;
        assert_eq!(sum, 3);

        // One-way, and batched without being asked.
        w.send(next, |w, text: String| println!("{} says {text}", w.caller()), "hello".to_owned());

        // State that each worker owns, reached without locks.
        let table = w.state(vec![0u64; 1000])?;
        table.send(w, next, |_, table, i: usize| table[i] += 1, 7);

        // After this, every call has run, and every call that they made.
        w.barrier()?;
        let total = w.all_reduce(table.with(w, |table| table[7]), |a, b| a + b)?;
        assert_eq!(total, w.size() as u64);
        Ok(())
    })?;
    Ok(())
}
