//! Writes the source of random structs and enums.

use fastrand::Rng;

const SKIP_IF: &str = "skip_serializing_if = \"is_default\"";

/// Returns the source of `count` types, and of a function `check_all` that checks each.
pub fn source(seed: u64, count: usize) -> String {
    let mut generator = Generator { rng: Rng::with_seed(seed), types: Vec::new(), sound: true };
    let mut source: String = (0..count).map(|_| generator.next_type()).collect();
    source += "fn check_all(tally: &mut Tally) {\n";
    for (index, Type { sound, .. }) in generator.types.iter().enumerate() {
        source += &format!("check::<T{index}>(tally, {sound});\n");
    }
    source + "}\n"
}

struct Type {
    /// Whether it has no skips but those on both sides of a field, so that all its values arrive.
    sound: bool,
    /// Whether it holds no other generated type.
    flat: bool,
}

struct Generator {
    rng: Rng,
    types: Vec<Type>,
    /// Whether the type that is being written is sound so far.
    sound: bool,
}

/// The fields of a struct or a variant: declared, with random values, and with defaults.
struct Fields {
    declaration: String,
    sample: String,
    default: String,
}

impl Generator {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.rng.usize(..choices.len())]
    }

    fn next_type(&mut self) -> String {
        let name = format!("T{}", self.types.len());
        self.sound = true;
        let rename =
            self.pick(&["", "", "", "rename(serialize = \"A\")", "rename(deserialize = \"B\")"]);
        let rename = rename.replace("= \"", &format!("= \"{name}"));
        let (declaration, sample, default) =
            if self.rng.bool() { self.an_enum(&name) } else { self.a_struct(&name) };
        self.types.push(Type { sound: self.sound, flat: !declaration.contains("<T") });
        format!(
            "#[derive(Debug, PartialEq, Serialize, Deserialize)] #[serde({rename})] {declaration}\n\
             impl Sample for {name} {{ fn sample(rng: &mut Rng) -> Self {{ {sample} }} }}\n\
             impl Default for {name} {{ fn default() -> Self {{ {default} }} }}\n"
        )
    }

    fn a_struct(&mut self, name: &str) -> (String, String, String) {
        let Fields { declaration, sample, default } = self.fields();
        let end = if declaration.ends_with('}') { "" } else { ";" };
        (
            format!("struct {name}{declaration}{end}"),
            format!("Self{sample}"),
            format!("Self{default}"),
        )
    }

    fn an_enum(&mut self, name: &str) -> (String, String, String) {
        let count = self.rng.usize(1..=4);
        let (mut variants, mut arms, mut default) = (String::new(), String::new(), None);
        // Equal payloads are what lets one variant pass for another.
        let shared = self.rng.bool().then(|| self.fields());
        for index in 0..count {
            let skip = match self.rng.u8(..4) {
                0 => self.pick(&["skip,", "skip_serializing,", "skip_deserializing,"]),
                _ => "",
            };
            self.sound &= skip.is_empty();
            let rename = self.rename(&format!("V{index}"));
            let fields = match &shared {
                Some(fields) => fields,
                None => &self.fields(),
            };
            variants += &format!("#[serde({skip}{rename})] V{index}{}, ", fields.declaration);
            arms += &format!("{index} => Self::V{index}{}, ", fields.sample);
            default.get_or_insert_with(|| format!("Self::V0{}", fields.default));
        }
        let sample = format!("match rng.usize(..{count}) {{ {arms} _ => unreachable!() }}");
        (format!("enum {name} {{ {variants} }}"), sample, default.unwrap())
    }

    fn rename(&mut self, name: &str) -> String {
        match self.rng.u8(..9) {
            0 => format!("alias = \"old_{name}\""),
            1 => format!("rename(serialize = \"out_{name}\")"),
            2 => format!("rename(deserialize = \"in_{name}\")"),
            _ => String::new(),
        }
    }

    fn fields(&mut self) -> Fields {
        let (count, named) = (self.rng.usize(..=4), self.rng.bool());
        // Equal types are what lets one field pass for another.
        let shared = (self.rng.u8(..4) > 0).then(|| self.field_type());
        let has_one_sided_skips = self.rng.u8(..3) > 0;
        let mut parts = [const { String::new() }; 3];
        for index in 0..count {
            let skip = if has_one_sided_skips {
                self.skip()
            } else {
                self.pick(&["", "", "skip,"]).to_owned()
            };
            let (label, rename) = if named {
                (format!("f{index}: "), self.rename(&format!("f{index}")))
            } else {
                Default::default()
            };
            let type_name = shared.clone().unwrap_or_else(|| self.field_type());
            // A field that is never written holds its default, which is what must arrive in it.
            let is_written = !skip.contains("skip,") && !skip.contains("skip_serializing,");
            let value = if is_written { "Sample::sample(rng)" } else { "Default::default()" };
            // In a tuple, only the last fields may have a default.
            let default =
                if named || index + 1 == count { self.pick(&["", "default,"]) } else { "" };
            parts[0] += &format!("#[serde({skip}{default}{rename})] {label}{type_name}, ");
            parts[1] += &format!("{label}{value}, ");
            parts[2] += &format!("{label}Default::default(), ");
        }
        let [declaration, sample, default] = parts.map(|part| match (named, count) {
            (true, _) => format!(" {{ {part}}}"),
            (false, 0) => part,
            (false, _) => format!("({part})"),
        });
        Fields { declaration, sample, default }
    }

    fn skip(&mut self) -> String {
        let written = self.pick(&["", "", "", "skip_serializing", SKIP_IF]);
        let read = self.pick(&["", "", "skip_deserializing"]);
        self.sound &=
            matches!((written, read), ("", "") | ("skip_serializing", "skip_deserializing"));
        [written, read]
            .iter()
            .filter(|skip| !skip.is_empty())
            .map(|skip| format!("{skip},"))
            .collect()
    }

    fn field_type(&mut self) -> String {
        let earlier = self.rng.usize(..4 * self.types.len() + 1);
        let Some(inner) = self.types.get(earlier).filter(|inner| inner.flat) else {
            return self
                .pick(&["u8", "u8", "u64", "u64", "String", "Option<u8>", "Vec<u8>"])
                .to_owned();
        };
        self.sound &= inner.sound;
        let holder = self.pick(&["Box<T>", "Option<T>", "Vec<T>", "HashMap<u8, Box<T>>"]);
        holder.replace('T', &format!("T{earlier}"))
    }
}
