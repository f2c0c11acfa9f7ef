//! Breadth-first search and connected components: `mpirun -n 4 target/release/examples/bfs [FILE]`

mod adjacency;
#[path = "../common/mod.rs"]
mod common;
mod edge_list;
mod graph;
mod input;
mod validate;

use std::cmp::Reverse;
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, value_parser};
use common::source::Source;
use common::{Agreed, Outcome, say, sum};
use graph::{Graph, NONE, Visit};
use rankwire::Worker;
use rankwire::containers::Array;

/// Searches an undirected graph breadth first, finds its connected components, and validates both.
///
/// Run it as `mpirun -n RANKS bfs [FILE]`.
#[derive(Parser)]
#[command(name = "bfs")]
struct Options {
    /// An edge list or a Matrix Market file, plain or gzip, which every host has, or - for standard
    /// input [default: a Kronecker graph]
    ///
    /// An edge is a line with two ids, separated by blanks, a comma, a semicolon or a bar. Further
    /// columns, lines that start with # or %, and a first line of column names are ignored.
    #[arg(conflicts_with_all = ["scale", "edge_factor", "seed"])]
    file: Option<Source>,

    /// Take the first two columns as edges, even if the file looks like an adjacency list
    #[arg(long, requires = "file")]
    edge_list: bool,

    /// The id to search from [default: the one with the most edges]
    #[arg(long)]
    root: Option<u64>,

    /// Also print each vertex's id, its distance or "-", and the least id in its component
    #[arg(long)]
    list: bool,

    /// The Kronecker graph has 2^SCALE ids
    #[arg(long, default_value_t = 17, value_parser = value_parser!(u32).range(1..=40))]
    scale: u32,

    /// The Kronecker graph's edges for each id
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(1..=1 << 20))]
    edge_factor: u32,

    /// Chooses the Kronecker graph
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn main() -> ExitCode {
    let options = Options::parse();
    common::run("bfs", |w| analyse(w, &options))
}

fn analyse(w: &Worker, options: &Options) -> Outcome {
    let edges = match &options.file {
        Some(file) => input::read(w, file, options.edge_list)?,
        None => input::kronecker(w, options.scale, options.edge_factor, options.seed)?,
    };
    let graph = Graph::build(w, edges)?;
    let edges = sum(w, graph.ends.len() / 2)?;
    say(w, format_args!("{} vertices, {edges} edges", graph.ids.len()))?;

    let (root_id, root) = choose_root(w, &graph, options.root)?;
    let start = Instant::now();
    let visits = graph.search(w, (w.id() == 0).then_some(root))?;
    let search_time = start.elapsed().as_secs_f64();
    validate::search(w, &graph, root, &visits)?;
    let reached =
        || visits.iter().zip(&graph.neighbours).filter(|(visit, _)| visit.distance != NONE);
    let count = sum(w, reached().count())?;
    let depth = w.all_reduce(reached().map(|(visit, _)| visit.distance).max(), Option::max)?;
    let searched = sum(w, reached().map(|(_, neighbours)| neighbours.len()).sum::<usize>())? / 2;
    say(w, format_args!("{root_id} reaches {count} vertices within {} steps", depth.unwrap_or(0)))?;

    let start = Instant::now();
    let leaders = graph.components(w)?;
    let components_time = start.elapsed().as_secs_f64();
    validate::components(w, &graph, leaders)?;
    let components = describe_components(w, &graph, leaders)?;
    let count = components.reduce(w, |_, &(size, _)| usize::from(size > 0), |a, b| a + b)?;
    let largest = components.reduce(w, |_, &(size, _)| size, usize::max)?;
    let (count, largest) = (count.unwrap_or(0), largest.unwrap_or(0));
    say(w, format_args!("{count} components, the largest of {largest} vertices"))?;

    if options.list {
        let own = components.get_many(w, leaders.into_local(w)?)?;
        list(w, &graph, &visits, own.into_iter().map(|(_, least)| least))?;
    }
    let (search, components) = (searched as f64 / search_time, edges as f64 / components_time);
    say(
        w,
        format_args!("validated; {search:.3e} edges/s searched, {components:.3e} for components"),
    )
}

/// Its id and its number.
fn choose_root(w: &Worker, graph: &Graph, wanted: Option<u64>) -> Outcome<(u64, usize)> {
    let degrees = graph.neighbours.iter().map(|list| Reverse(list.len()));
    let busiest = graph.ids.with_local(w, |ids| degrees.zip(ids.iter().copied()).min());
    let busiest = w.all_reduce(busiest, |a, b| a.into_iter().chain(b).min())?;
    let id = wanted.or(busiest.map(|(_, id)| id)).expect("the input has a vertex");
    let missing = || Agreed(format!("the graph has no vertex {id} to search from"));
    let number = graph.numbers.get(w, &id).wait()?.ok_or_else(missing)?;
    w.barrier()?;
    Ok((id, number))
}

/// At each component's leader, its size and its least id.
fn describe_components(
    w: &Worker,
    graph: &Graph,
    leaders: Array<usize>,
) -> Outcome<Array<(usize, u64)>> {
    let components = graph.array(w, std::iter::repeat((0, u64::MAX)))?;
    leaders.for_each_local(w, |vertex, &mut leader| {
        let id = graph.ids.with_local(w, |ids| ids[graph.ids.locate(vertex).1]);
        components.update(w, leader, |_, _, all, id: u64| *all = (all.0 + 1, id.min(all.1)), id);
    })?;
    Ok(components)
}

fn list(w: &Worker, graph: &Graph, visits: &[Visit], least: impl Iterator<Item = u64>) -> Outcome {
    let own = graph.ids.with_local(w, |ids| ids.to_vec()).into_iter().zip(visits).zip(least);
    let own: Vec<_> = own.map(|((id, visit), least)| (id, visit.distance, least)).collect();
    let mut all = w.gather(0, own)?.unwrap_or_default().concat();
    all.sort_unstable();
    let line = |&(id, distance, least): &_| match distance {
        NONE => format!("{id}\t-\t{least}"),
        _ => format!("{id}\t{distance}\t{least}"),
    };
    all.chunks(4096)
        .try_for_each(|some| say(w, some.iter().map(line).collect::<Vec<_>>().join("\n")))
}
