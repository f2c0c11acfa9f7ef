//! `bfs`, beside a sequential search.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;

use super::{ONE_RANK, SHAPES, Shape, answer_of, file};

/// What `bfs --list` must print. The ids up to `declared` are vertices in any case.
fn sequential(edges: &[(u64, u64)], declared: u64, root: Option<u64>) -> String {
    let mut graph: BTreeMap<_, _> = (1..=declared).map(|id| (id, Vec::new())).collect();
    for (from, to) in edges.iter().flat_map(|&(a, b)| [(a, b), (b, a)]) {
        graph.entry(from).or_default().push(to);
    }
    let search = |root: u64| {
        let (mut distances, mut queue) = (BTreeMap::from([(root, 0)]), VecDeque::from([root]));
        while let Some(id) = queue.pop_front() {
            let distance = distances[&id] + 1;
            for &other in &graph[&id] {
                distances.entry(other).or_insert_with(|| {
                    queue.push_back(other);
                    distance
                });
            }
        }
        distances
    };
    let (mut components, mut sizes) = (BTreeMap::new(), Vec::new());
    for &id in graph.keys() {
        if !components.contains_key(&id) {
            let members = search(id);
            sizes.push(members.len());
            components.extend(members.into_keys().map(|member| (member, id)));
        }
    }
    let root = root.unwrap_or(*graph.iter().rev().max_by_key(|(_, list)| list.len()).unwrap().0);
    let distances = search(root);
    let (reached, depth) = (distances.len(), distances.values().max().unwrap());
    let mut text = format!("{} vertices, {} edges\n", graph.len(), edges.len());
    text += &format!("{root} reaches {reached} vertices within {depth} steps\n");
    let (count, largest) = (sizes.len(), sizes.iter().max().unwrap());
    text += &format!("{count} components, the largest of {largest} vertices\n");
    for (id, component) in components {
        let distance = distances.get(&id).map_or("-".to_owned(), usize::to_string);
        text += &format!("{id}\t{distance}\t{component}\n");
    }
    text
}

/// Sparse, so that it has many components, with a long path, loops, and repeated edges.
pub fn assert_agrees_on_a_random_graph(shape: Shape, vertices: usize) {
    let mut random = Rng::with_seed(vertices as u64);
    let mut ids: Vec<_> = (0..vertices).map(|nth| random.u64(..) >> (nth % 50)).collect();
    ids[..2].copy_from_slice(&[0, u64::MAX]);
    let (path, others) = ids.split_at(vertices / 30);
    let mut pick = || others[random.usize(..others.len())];
    let mut edges: Vec<_> = (0..vertices * 3 / 4).map(|_| (pick(), pick())).collect();
    edges.extend(path.windows(2).map(|pair| (pair[0], pair[1])));
    edges.extend([(path[2], edges[0].0), (path[1], path[1]), edges[0], (edges[1].1, edges[1].0)]);
    random.shuffle(&mut edges);

    let lines: String = edges.iter().map(|(from, to)| format!("{from}\t{to}\n")).collect();
    let path = file("random.txt", format!("# Directed graph\n# FromNodeId\tToNodeId\n{lines}"));
    let answer = shape.answer("bfs", &[&path, "--list", "--root=0"]);
    assert!(answer == sequential(&edges, 0, Some(0)), "{shape:?} gave:\n{answer}");
}

#[test]
fn agrees_with_a_sequential_search() {
    let kronecker =
        |shape: Shape| shape.answer("bfs", &["--scale=10", "--edge-factor=2", "--list"]);
    let alone = kronecker(Shape(1, 1));
    assert!(alone.lines().next().unwrap().ends_with(" vertices, 2048 edges"), "{alone}");
    for shape in SHAPES {
        assert_agrees_on_a_random_graph(shape, 6000);
        assert!(kronecker(shape) == alone, "{shape:?}");
    }
}

const EDGES: [(u64, u64); 4] = [(1, 2), (3, 2), (7, 9), (2, 4)];

#[test]
fn reads_edge_lists_as_they_are_published() {
    let texts: [&[u8]; 7] = [
        b"\xef\xbb\xbf1 2\r\n3\t2\r\n\r\n  7   9  \r\n2 4",
        b"\xef\xbb\xbf# caf\xe9\n% sym\n1 2 0.5 1e9\n# between\n3 2 -1\n7 9 # why\n2 4 0,5\n\n\n",
        b"id_1,id_2\n1,2\n3, 2\n7 ,9,5,text with blanks\n2,4,\n,,\n",
        b"\"source node\";\"target node\"\r\n\"1\";\"2\"\r\n3;2;0,5\r\n07;009\r\n2;4\r\n",
        b"Source Node,Target Node\n1,2\n3.0,2.0\n7,9\n2,4\n",
        b"1|2|-1\n3|2|0\n7|9|0\n2|4|0\n",
        b"1 2 {}\n3 2 {'weight': 4}\n\xef\xbb\xbf7 9 {}\n2 4 {}\n",
    ];
    let expected = sequential(&EDGES, 0, None);
    for text in texts {
        let answer = ONE_RANK.answer("bfs", &[&file("published.txt", text), "--list"]);
        assert_eq!(answer, expected, "{}", text.escape_ascii());
    }
    assert_eq!(answer_of(&ONE_RANK.run("bfs", &["/dev/stdin", "--list"], texts[0])), expected);
}

#[test]
fn reads_matrix_market_with_its_lone_vertices() {
    let body = "%\r\n\r\n 10 10\t4\r\n1 2 .5\r\n3 2 1e-3\r\n7 9 0\r\n2 4 -1";
    for (name, banner) in [
        ("matrix.txt", "\u{feff}%%MatrixMarket matrix coordinate real symmetric\r\n"),
        ("matrix.txt", "%MatrixMarket MATRIX Coordinate Pattern General\n"),
        ("matrix.MTX", ""),
    ] {
        let answer = ONE_RANK.answer("bfs", &[&file(name, [banner, body].concat()), "--list"]);
        assert_eq!(answer, sequential(&EDGES, 10, None), "{banner}");
    }
}

#[test]
fn names_the_first_malformed_line() {
    let good = |count| "10 20\r\n\n# note\n".repeat(count);
    for (bad, before) in [("5", 0), ("1 -2", 33), ("1.5 2", 70), ("1,024 7", 99), ("a b", 1)] {
        let path =
            file("malformed.txt", format!("{}{bad}\n{}x\n", good(before), good(99 - before)));
        let complaint = format!("malformed.txt, line {}: expected two vertex ids", 3 * before + 1);
        let shape = if before == 70 { Shape(2, 2) } else { ONE_RANK };
        shape.assert_refuses("bfs", &[&path], &complaint);
    }
}

#[test]
fn refuses_what_is_no_graph() {
    let matrix = |rest: &str| format!("%%MatrixMarket matrix {rest}").into_bytes();
    for (text, complaint) in [
        (b"1 2\n18446744073709551616 1".to_vec(), "line 2: expected two vertex ids"),
        (b"# note\r1 2\r".to_vec(), "line 1: a carriage return"),
        (b"\xff\xfe1\0 \x002\0".to_vec(), "is UTF-16"),
        (b"id,source,target\n0,1,2\n".to_vec(), "line 1: an edge's ends must be the first two"),
        (b"id,source_id,target_id\n0,1,2\n".to_vec(), "line 1: an edge's ends must be the first"),
        (b"\"from\" \"to\"\n\"1\" 5 7\n".to_vec(), "line 2: it has more fields than the header"),
        (b"1\t2\t5\n1\t\t5\n".to_vec(), "line 2: a cell before the edge's second end is empty"),
        (b"1\t2\t5\n\t2\t5\n".to_vec(), "line 2: a cell before the edge's second end is empty"),
        (matrix("coordinate\n9000000000000000 9000000000000000 1\n1 1\n"), "vertices do not fit"),
        (b"# nothing\n".to_vec(), "has no edges"),
        (matrix("array real general\n2 2\n"), "line 1: a graph needs the format coordinate"),
        (matrix("coordinate\n2 3 1\n1 1\n"), "line 2: a graph's matrix is square, not 2 x 3"),
        (matrix("coordinate\n2 2 2\n1 1\n0 1\n"), "line 4: the entry (0, 1) lies outside"),
        (matrix("coordinate\n2 2 3\n1 1\n2 1\n"), "has 2 entries, but its size line says 3"),
    ] {
        ONE_RANK.assert_refuses("bfs", &[&file("refused.txt", text)], complaint);
    }
    ONE_RANK.assert_refuses("bfs", &["/no/such/file"], "cannot read /no/such/file");
    ONE_RANK.assert_refuses("bfs", &["--scale=2", "--root=4"], "no vertex 4");
}

#[test]
fn refuses_adjacency_lists_by_name() {
    const METIS: &str = "looks like a METIS adjacency list";
    const LIST: &str = "an adjacency list";
    // A ring, with a row for each vertex from its two neighbours.
    let ring = |head: &str, row: fn(u64, u64, u64) -> String| {
        let rows = (1..=60).map(|id| row(id, (id + 58) % 60 + 1, id % 60 + 1) + "\n");
        format!("{head}{}", rows.collect::<String>())
    };
    for (text, complaint) in [
        (ring("60 60\n", |_, a, b| format!("{a} {b}")), METIS),
        (ring("% a ring\r\n60 60\r\n", |_, a, b| format!(" {a} {b} \r\n% next\r")), METIS),
        (ring("60 60\n", |_, a, b| format!("{} {}", a - 1, b - 1)), METIS),
        (ring("62 60\n", |_, a, b| format!("{a}\t{b}")) + "\n\n", METIS),
        (ring("60 60 001\n", |_, a, b| format!("{a} 70 {b} 70")), METIS),
        (ring("60 60 10\n", |_, a, b| format!("99 {a} {b}")), METIS),
        (ring("60 60 111 2\n", |_, a, b| format!("1 8 9 {a} 5 {b} 5")), METIS),
        ("3 2\n2\n1 3\n2\n".to_owned(), "an adjacency list, such as METIS"),
        ("9 12\n2 4\n1 3 5\n2 6\n".to_owned(), "an adjacency list, such as METIS"),
        (ring("", |id, a, b| format!("{id} {a} {b}")), LIST),
        (ring("node,first,second\n", |id, a, b| format!("{id},{a},{b}")), LIST),
        (ring("", |id, _, b| format!("{id} {b} {} {}", b % 60 + 1, (b + 1) % 60 + 1)), LIST),
        (ring("", |id, a, b| format!("{id}: {a} {b}")), LIST),
        (ring("", |id, a, b| format!("{id}\t{a},{b}")), LIST),
        ("0 1 2 3\n1 2\n2 3\n".to_owned(), LIST),
        ("0\t1\t2\t\n1\t2\t\n".to_owned(), LIST),
        ("0 1 0.5 2 0.5\n1 2 0.25\n".to_owned(), LIST),
    ] {
        ONE_RANK.assert_refuses("bfs", &[&file("adjacency.txt", text)], complaint);
    }
    let path = file("ring.graph", ring("60 60\n", |_, a, b| format!("{a} {b}")));
    Shape(2, 2).assert_refuses("bfs", &[&path], METIS);
}

#[test]
fn refuses_dimacs_by_name() {
    for text in [
        "c a path made from three vertices\np sp 3 2\na 1 2 5\na 2 3 7\n",
        "c\n\nc FILE: path.col\np edge 3 2\ne 1 2\ne 2 3\n",
        "p sp 3 2\na 1 2 5\na 2 3 7\n",
        "p tw 3 2\n1 2\n2 3\n",
        "e 1 2\ne 2 3\n",
    ] {
        ONE_RANK.assert_refuses("bfs", &[&file("dimacs.txt", text)], "this is a DIMACS file");
    }
}

#[test]
fn takes_edge_lists_that_resemble_adjacency_lists() {
    let cycle = [(1, 2), (2, 3), (3, 4), (4, 1)];
    let counted = [(3, 2), (1, 2), (2, 3)];
    let triangle = [(2, 3), (1, 3), (1, 2)];
    for (text, edges) in [
        ("1 2 5\n3 2 1\n7 9 2\n2 4 3\n", &EDGES[..]),
        ("1 2 1 1700000000\n3 2 1 1700000005\n7 9 1 1700000007\n2 4 1 1700000009\n", &EDGES),
        ("1,2,5\n3,2,\n7,9,2\n2,4,\n", &EDGES),
        ("1\t2\t5\n3\t2\t\n7\t9\t2\n2\t4\t\n", &EDGES),
        ("source target weight\n1 2 5\n3 2\n7 9 2\n2 4\n", &EDGES),
        ("c d\n1 2\n3 2\n7 9\n2 4\n", &EDGES),
        ("1 2 1\n2 3 1\n3 4 1\n4 1 1\n", &cycle),
        ("1 2 4 2001\n2 3 1 2002\n3 4 1 2003\n4 1 2 2004\n", &cycle),
        ("3 2\n1 2\n2 3\n\n", &counted),
        ("2 3\n1 3\n1 2\n", &triangle),
    ] {
        let answer = ONE_RANK.answer("bfs", &[&file("edges.graph", text), "--list"]);
        assert_eq!(answer, sequential(edges, 0, None), "{text}");
    }
    let ragged = file("ragged.txt", "1 2 5\n3 2\n7 9 2\n2 4\n");
    ONE_RANK.assert_refuses("bfs", &[&ragged], "pass --edge-list");
    let answer = ONE_RANK.answer("bfs", &[&ragged, "--list", "--edge-list"]);
    assert_eq!(answer, sequential(&EDGES, 0, None));
}

#[test]
fn takes_no_error_value_of_a_spreadsheet_for_a_comment() {
    for (before, row) in [(0, "#N/A,5"), (3, "#N/A"), (1, "#REF!\t#REF!"), (2, "#NV;7")] {
        let text = format!("{}{row}\n3,4\n", "1,2\n".repeat(before));
        let complaint = format!("line {}: expected two vertex ids", before + 1);
        ONE_RANK.assert_refuses("bfs", &[&file("sheet.csv", text)], &complaint);
    }
    let text = "#FROM TO\n#####\n# N/A\n#Note!\n1 2 #N/A\n#5 6\n3 2\n7 9\n2 4\n";
    let answer = ONE_RANK.answer("bfs", &[&file("sheet.csv", text), "--list"]);
    assert_eq!(answer, sequential(&EDGES, 0, None));
}
