//! The merged results as text: a line for each measurement and setting.

use super::results::{Job, Results, Setting, figure_text, spread};

pub fn text(Results { settings, rows }: &Results) -> String {
    let mut lines = Vec::new();
    for Setting { name, jobs } in settings {
        for job @ Job { ranks, hosts, transport, cpu, .. } in jobs {
            let peer = job.peer();
            lines.push(format!(
                "{name}: ranks {ranks}, hosts {hosts}, over {transport}; {cpu}; {peer}"
            ));
        }
    }
    lines
        .push("Figures are medians of the jobs. The ratio is our time over the peer's.".to_owned());
    let width = settings.iter().map(|setting| setting.name.chars().count()).fold(7, usize::max);
    let mut add = |[title, unit, setting, jobs, ours, peer, theirs, ratio, range]: [&str; 9]| {
        let line = format!(
            "{title:<29} {unit:<11} {setting:<width$} {jobs:>4} {ours:>12}   {peer:<9} {theirs:>12} {ratio:>8}   {range}"
        );
        lines.push(line.trim_end().to_owned());
    };
    add(["", "", "setting", "jobs", "rankwire", "peer", "", "ratio", "range"]);
    let median =
        |figures| spread(figures).map_or(String::new(), |[_, median, _]| figure_text(median));
    for row in rows {
        for (setting, cell) in
            settings.iter().zip(&row.cells).filter(|(_, cell)| !cell.ours.is_empty())
        {
            let range = spread(&cell.ratios)
                .map(|[least, _, most]| format!("{}-{}", figure_text(least), figure_text(most)));
            add([
                &row.title(),
                &row.unit,
                &setting.name,
                &cell.ours.len().to_string(),
                &median(&cell.ours),
                row.peer.as_deref().unwrap_or_default(),
                &median(&cell.theirs),
                &median(&cell.ratios),
                &range.unwrap_or_default(),
            ]);
        }
    }
    lines.join("\n") + "\n"
}
