//! Turns a kernel's file and constants into plain WGSL.
//!
//! | In a file | Becomes |
//! |---|---|
//! | the name of a constant | its value |
//! | `#include name` | that file |
//! | `#if NAME`, `#elif NAME`, `#else`, `#end` | the first branch whose constant is set and not 0 |
//! | `#unroll i COUNT`, `#end` | a block for each `i`, so that arrays can stay in registers |
//! | `#each LIST`, `#end` | a copy with each entry's constants, and its index for every `$` |
//! | `@binding(auto)` | the next binding, which the host fills by the variable's name |
//!
//! With `ROLLED` set, `#unroll` makes a loop: a software adapter takes long to compile long code.

use std::fmt::Write;

use crate::shader::{self, Constant, Constants, Shader};

/// A storage buffer that a kernel declares.
pub struct Binding {
    pub name: String,
    pub writable: bool,
}

#[derive(Default)]
pub struct Source {
    pub text: String,
    pub bindings: Vec<Binding>,
}

pub fn preprocess(shader: &Shader) -> Result<Source, String> {
    let scope = Scope { constants: shader.constants.clone(), instance: String::new() };
    let mut source = Source::default();
    source.include("common", &scope)?;
    source.include(shader.file, &scope)?;
    // Directives come first, and may only name what the adapter has.
    if source.text.contains("coop_mat") {
        source.text.insert_str(0, "enable f16;\nenable wgpu_cooperative_matrix;\n");
    }
    Ok(source)
}

struct Scope {
    constants: Constants,
    instance: String,
}

impl Scope {
    fn with(&self, constants: Constants) -> Self {
        Self { constants, instance: self.instance.clone() }
    }

    fn count(&self, name: &str) -> Option<usize> {
        match self.constants.get(name) {
            Some(&Constant::Count(count)) => Some(count),
            Some(&Constant::Flag(flag)) => Some(flag.into()),
            _ => name.parse().ok(),
        }
    }
}

impl Source {
    fn include(&mut self, name: &str, scope: &Scope) -> Result<(), String> {
        let text = shader::file(name).ok_or_else(|| format!("there is no {name}.wgsl"))?;
        self.expand(&text.lines().collect::<Vec<_>>(), scope)
    }

    fn expand(&mut self, mut lines: &[&'static str], scope: &Scope) -> Result<(), String> {
        while let Some((line, rest)) = lines.split_first() {
            lines = rest;
            let Some(directive) = line.strip_prefix('#') else {
                self.emit(line, scope);
                continue;
            };
            let unknown = || format!("cannot expand `{line}`");
            match directive.split(' ').collect::<Vec<_>>()[..] {
                ["include", name] => self.include(name, scope)?,
                ["if", _] => {
                    let (mut opening, mut taken) = (*line, false);
                    while opening != "#end" {
                        let holds = opening
                            .split_once(' ')
                            .is_none_or(|(_, name)| scope.count(name).is_some_and(|n| n > 0));
                        let (body, closing) = take_block(&mut lines)?;
                        if holds && !std::mem::replace(&mut taken, true) {
                            self.expand(body, scope)?;
                        }
                        opening = closing;
                    }
                }
                ["unroll", name, count] => {
                    let (body, _) = take_block(&mut lines)?;
                    self.unroll(name, scope.count(count).ok_or_else(unknown)?, body, scope)?;
                }
                ["each", name] => {
                    let (body, _) = take_block(&mut lines)?;
                    let Some(Constant::List(list)) = scope.constants.get(name) else {
                        return Err(unknown());
                    };
                    for (index, own) in list.iter().enumerate() {
                        let constants = scope.constants.clone().and(own);
                        self.expand(body, &Scope { constants, instance: index.to_string() })?;
                    }
                }
                _ => return Err(unknown()),
            }
        }
        Ok(())
    }

    fn unroll(
        &mut self,
        name: &'static str,
        count: usize,
        body: &[&'static str],
        scope: &Scope,
    ) -> Result<(), String> {
        if count > 1 && scope.count("ROLLED") == Some(1) {
            // The bound adds a 0 that the driver cannot see through, or it would unroll the loop
            // anyway.
            _ = writeln!(
                self.text,
                "for (var {name} = 0u; {name} < {count}u + (launch.dynamic_count >> 31u); {name}++) {{"
            );
            return self.expand(body, scope).map(|()| self.text.push_str("}\n"));
        }
        (0..count).try_for_each(|index| {
            self.text.push_str("{\n");
            self.expand(body, &scope.with(scope.constants.clone().with(name, index)))?;
            self.text.push_str("}\n");
            Ok(())
        })
    }

    fn emit(&mut self, line: &str, scope: &Scope) {
        let mut code = line.split("//").next().unwrap_or(line).replace('$', &scope.instance);
        if let Some((address_space, variable)) =
            code.split_once("> ").filter(|_| code.contains("(auto)"))
        {
            let name = variable.split(':').next().unwrap_or(variable).into();
            self.bindings.push(Binding { name, writable: address_space.ends_with("read_write") });
            code = code.replace("auto", &(self.bindings.len() - 1).to_string());
        }
        let ends_word = |char: char| !char.is_ascii_alphanumeric() && char != '_';
        for piece in code.split_inclusive(ends_word) {
            let word = piece.trim_end_matches(ends_word);
            match scope.constants.get(word).filter(|_| !self.text.ends_with('.')) {
                Some(value) => _ = write!(self.text, "{value}{}", &piece[word.len()..]),
                None => self.text.push_str(piece),
            }
        }
        self.text.push('\n');
    }
}

/// Takes the lines up to the directive that closes the open block, and that directive.
fn take_block<'a>(
    lines: &mut &'a [&'static str],
) -> Result<(&'a [&'static str], &'static str), String> {
    let mut depth = 0;
    for (at, line) in lines.iter().enumerate() {
        match line.split(' ').next() {
            Some("#end" | "#elif" | "#else") if depth == 0 => {
                let body = &lines[..at];
                *lines = &lines[at + 1..];
                return Ok((body, line));
            }
            Some("#end") => depth -= 1,
            Some("#if" | "#unroll" | "#each") => depth += 1,
            _ => {}
        }
    }
    Err("a block has no #end".into())
}
