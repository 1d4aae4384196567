//! Refuses what clang accepts and Apple's compiler would not, or what the emulator cannot model.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail, ensure};

/// For both dialects.
pub fn check_text(source: &str) -> Result<()> {
    ensure!(!source.contains("#include \""), "files are joined by their `KernelSet`, not included");
    ensure!(
        source.matches("__shared__").count() <= 1,
        "shared memory comes only from Thread::shared"
    );
    Ok(())
}

/// One line of clang's dump of a syntax tree.
struct Node<'a> {
    depth: usize,
    kind: &'a str,
    text: &'a str,
}

impl<'a> Node<'a> {
    fn parse(line: &'a str) -> Self {
        let text = line.trim_start_matches(['|', '`', '-', ' ']);
        Self {
            depth: (line.len() - text.len()) / 2,
            kind: text.split(' ').next().unwrap_or(""),
            text,
        }
    }

    /// As it was written.
    fn ty(&self) -> &'a str {
        self.text.split('\'').nth(1).unwrap_or("")
    }

    /// The word before the type.
    fn name(&self) -> &'a str {
        self.text.split(" '").next().and_then(|head| head.rsplit(' ').next()).unwrap_or("")
    }

    /// Whether it is the compiler's own, or belongs to the stubs.
    fn is_foreign(&self) -> bool {
        let words = || self.text.split(' ');
        let is_stub =
            |word: &str| ["metal", "emu", "EmuPlace"].contains(&word) || word.starts_with("emu_");
        self.kind.ends_with("Decl")
            && (words().any(|word| word == "implicit")
                || self.depth == 1 && (self.kind == "LinkageSpecDecl" || words().any(is_stub)))
    }
}

/// What is wrong with the first of `nodes`, which are in the order of the dump.
fn complaint(nodes: &[Node]) -> Option<&'static str> {
    let (node, ty) = (&nodes[0], nodes[0].ty());
    let written = match node.kind {
        "FunctionDecl" | "CXXMethodDecl" => ty.split('(').next().unwrap_or(""),
        "VarDecl"
        | "ParmVarDecl"
        | "FieldDecl"
        | "TypedefDecl"
        | "TypeAliasDecl"
        | "CStyleCastExpr"
        | "CXXStaticCastExpr"
        | "CXXReinterpretCastExpr" => ty,
        _ => "",
    };
    let is_remote = |node: &Node| node.ty().contains("__global") || node.ty().contains("__local");
    if written.contains("__generic") {
        Some("a pointer or reference has no address space")
    } else if written.contains("long long")
        || node.kind == "IntegerLiteral" && ty.contains("long long")
    {
        Some("Metal has no long long")
    } else if matches!(node.kind, "UsingDirectiveDecl" | "UsingDecl") {
        Some("a using-directive or using-declaration lets Metal's names clash with the kernels'")
    } else if node.kind == "CallExpr" && node.text.ends_with(" adl") {
        Some("a function is found only through its arguments, and needs its namespace")
    } else if node.kind == "ParmVarDecl" && ty.contains("metal::") {
        Some("a parameter has a type of Metal's, so calls would also find Metal's functions")
    } else if node.kind == "LambdaExpr" {
        Some("Metal has no lambdas")
    } else if node.kind == "GotoStmt" {
        Some("Metal has no goto")
    } else if node.kind == "VarDecl" && node.text.contains(" static") && !ty.contains("__constant")
    {
        Some("a static variable is not in the constant address space")
    } else if ty == "<bound member function type>"
        && nodes.get(1).is_some_and(|cast| cast.text.contains("<AddressSpaceConversion>"))
        && nodes.get(2).is_some_and(is_remote)
    {
        Some("a method is called on an object outside the thread address space")
    } else {
        None
    }
}

/// Checks the output of `-ast-dump` for Metal source.
pub fn check_metal(dump: &str) -> Result<()> {
    let mut skip_below = usize::MAX;
    let own = |node: &Node| {
        if node.depth <= skip_below {
            skip_below = if node.is_foreign() { node.depth } else { usize::MAX };
        }
        skip_below == usize::MAX
    };
    let nodes: Vec<_> = dump.lines().map(Node::parse).filter(own).collect();

    let mut calls: HashMap<&str, Vec<&str>> = HashMap::new();
    let mut names = HashMap::new();
    let mut function = "";
    for (index, node) in nodes.iter().enumerate() {
        let mut addresses = node.text.split(' ').filter(|word| word.starts_with("0x"));
        match node.kind {
            "FunctionDecl" | "CXXMethodDecl" => {
                function = addresses.next().unwrap_or("");
                names.insert(function, node.name());
                // Calls may name an earlier declaration of this function.
                if node.text.contains(" prev 0x") {
                    calls.entry(addresses.next_back().unwrap_or("")).or_default().push(function);
                }
            }
            "DeclRefExpr" | "MemberExpr" if node.ty().contains(['(', '<']) => {
                calls.entry(function).or_default().extend(addresses.nth(1));
            }
            _ => {}
        }
        if let Some(why) = complaint(&nodes[index..]) {
            bail!(
                "{why}, in or after {}: {}",
                names.get(function).unwrap_or(&"the prelude"),
                node.text
            )
        }
    }
    for (&function, name) in &names {
        let (mut reached, mut pending) = (HashSet::new(), vec![function]);
        while let Some(caller) = pending.pop() {
            pending.extend(
                calls.get(caller).into_iter().flatten().filter(|&&callee| reached.insert(callee)),
            );
        }
        ensure!(!reached.contains(function), "Metal has no recursion, and {name} calls itself");
    }
    Ok(())
}
