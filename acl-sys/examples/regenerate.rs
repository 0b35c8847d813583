//! Writes `src/generated/` from `include/cann.h`.
//!
//! `cargo run -p ascend-acl-sys --features bindgen --example regenerate [-- --check]`
//!
//! `--check` writes nothing and fails on a difference. If `ASCEND_HOME_PATH` names an installed CANN, the header is
//! first compared with that release's own headers.

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use bindgen::callbacks::{IntKind, ParseCallbacks};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const BANNER: &str = "// Generated from include/cann.h by examples/regenerate.rs. Do not edit.\n\n";
/// Releases differ on whether an operator's outputs are `const`, which is no part of the ABI, so this makes them all so.
/// `aclCreateTensor` has been compared by then, and steps aside.
const CONST_TENSORS: &str =
    "typedef const aclTensor AnyTensor;\n#define aclTensor AnyTensor\n#define aclCreateTensor createAnyTensor\n";

fn main() -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let header = root.join("include/cann.h");
    let functions = functions(&header)?;
    if let Some(home) = env::var_os("ASCEND_HOME_PATH") {
        compare_with_installed(&header, &PathBuf::from(home).join("include"), &functions)?;
    }
    let check = env::args().any(|arg| arg == "--check");
    for (name, text) in [("types.rs", types(&header)?), ("functions.rs", function_macros(&functions)?)] {
        let path = root.join("src/generated").join(name);
        let text = format!("{BANNER}{text}");
        if !check {
            fs::write(path, text)?;
        } else if fs::read_to_string(&path)? != text {
            return Err(format!("{} is out of date: run this again without --check", path.display()).into());
        }
    }
    Ok(())
}

/// Gives each `#define` the type of the parameter or result that it is used with.
#[derive(Debug)]
struct ConstantTypes;

impl ParseCallbacks for ConstantTypes {
    fn int_macro(&self, name: &str, _value: i64) -> Option<IntKind> {
        Some(match name {
            _ if name.starts_with("ACL_EVENT_") => IntKind::U32,
            _ if name.ends_with("_ON_FAILURE") => IntKind::U64,
            _ => IntKind::I32,
        })
    }
}

fn builder(header: &Path) -> bindgen::Builder {
    bindgen::builder()
        .header(header.to_string_lossy())
        .allowlist_item("(acl|ACL|Hccl|HCCL).*")
        .use_core()
        .prepend_enum_name(false)
        .generate_comments(false)
        .disable_header_comment()
        .layout_tests(false)
        .formatter(bindgen::Formatter::Prettyplease)
        .parse_callbacks(Box::new(ConstantTypes))
}

fn types(header: &Path) -> Result<String> {
    Ok(builder(header).ignore_functions().generate()?.to_string())
}

struct Function {
    name: String,
    /// `name: type` each.
    params: Vec<String>,
    returns: String,
}

fn functions(header: &Path) -> Result<Vec<Function>> {
    let code = builder(header).with_codegen_config(bindgen::CodegenConfig::FUNCTIONS).generate()?.to_string();
    let code = code.split_whitespace().collect::<Vec<_>>().join(" ");
    let parse = |text: &str| {
        let (name, rest) = text.split_once('(')?;
        let (params, rest) = rest.split_once(") -> ")?;
        let params = params.split(',').map(str::trim).filter(|param| !param.is_empty()).map(String::from).collect();
        Some(Function { name: name.into(), params, returns: rest.split_once(';')?.0.into() })
    };
    code.split("pub fn ").skip(1).map(|text| parse(text).ok_or_else(|| format!("cannot read {text}").into())).collect()
}

/// bindgen's `extern` block would need CANN at link time, so its declarations become the input of two macros.
fn function_macros(functions: &[Function]) -> Result<String> {
    let (mut all, mut operators) = (String::new(), String::new());
    for Function { name, params, returns } in functions {
        writeln!(all, "            fn {name}({}) -> {returns};", params.join(", "))?;
        if let Some(launch) = name.strip_suffix("GetWorkspaceSize") {
            let variant = launch.trim_start_matches("aclnn");
            let own_params = params[..params.len() - 2].join(", ");
            writeln!(operators, "            {variant} {launch} {name}({own_params});")?;
        }
    }
    let wrap = |doc: &str, name: &str, body: &str| {
        format!(
            "/// {doc}\n/// The types are named as this crate exports them.\n#[doc(hidden)]\n#[macro_export]\n\
             macro_rules! {name} {{\n    ($callback:ident) => {{\n        $callback! {{\n{body}        }}\n    }};\n}}\n"
        )
    };
    let all =
        wrap("Calls a macro with `fn name(param: type, ..) -> type;` for every function.", "for_each_function", &all);
    let operators = wrap(
        "Calls a macro with `Variant phase_two phase_one(param: type, ..);` for every operator, leaving out\n\
         /// the closing `workspaceSize` and `executor`.",
        "for_each_operator",
        &operators,
    );
    Ok(format!("{all}\n{operators}"))
}

/// Has clang read our prototypes after CANN's, where one that differs is an error, and assert our constants' values.
/// What this release does not have is passed over, and listed.
fn compare_with_installed(header: &Path, include: &Path, functions: &[Function]) -> Result<()> {
    if !include.join("acl/acl.h").is_file() {
        return Err(format!(
            "{} has no acl/acl.h: point ASCEND_HOME_PATH at a toolkit, or unset it",
            include.display()
        )
        .into());
    }
    let mut source = String::from("#include <acl/acl.h>\n#define ACL_SYS_CHECK_RUNTIME\n");
    if include.join("hccl/hccl.h").is_file() {
        source.push_str("#include <hccl/hccl.h>\n#define ACL_SYS_CHECK_HCCL\n");
    }
    let mut operators = String::new();
    if let Ok(entries) = fs::read_dir(include.join("aclnnop")) {
        source.push_str(
            "#include <aclnn/acl_meta.h>\n#include <aclnn/opdev/op_errno.h>\n#define ACL_SYS_CHECK_OPERATORS\n",
        );
        for entry in entries {
            let path = entry?.path();
            let text = String::from_utf8_lossy(&fs::read(&path).unwrap_or_default()).into_owned();
            if functions
                .iter()
                .any(|function| function.name.ends_with("WorkspaceSize") && text.contains(&function.name))
            {
                writeln!(operators, "#include \"{}\"", path.display())?;
            }
        }
    }
    let compile = |source: &str| {
        let folders = ["", "aclnn", "aclnnop"].map(|folder| format!("-I{}", include.join(folder).display()));
        let builder = bindgen::builder().header_contents("compare.hpp", source).allowlist_item("(acl|ACL|Hccl|HCCL).*");
        let builder =
            builder.prepend_enum_name(false).generate_comments(false).formatter(bindgen::Formatter::Prettyplease);
        builder.clang_args(["-x", "c++", "-Wno-deprecated-declarations"]).clang_args(folders).generate()
    };

    let theirs = compile(&format!("{source}{operators}"))?.to_string();
    let mut absent: Vec<&str> = functions.iter().map(|function| function.name.as_str()).collect();
    absent.retain(|name| !theirs.contains(&format!("pub fn {name}(")));
    let ours = types(header)?;
    for constant in ours.split("pub const ").skip(1) {
        let parts = constant.split_once(':').and_then(|(name, rest)| Some((name, rest.split(['=', ';']).nth(1)?)));
        let (name, value) = parts.ok_or_else(|| format!("cannot read {constant}"))?;
        if theirs.contains(&format!("pub const {name}:")) {
            writeln!(source, "static_assert({name} == {value}, \"{name} differs\");")?;
        } else {
            absent.push(name);
        }
    }
    let include_ours = format!("#include \"{}\"\n", header.display());
    compile(&format!("{source}{include_ours}"))?;
    if !operators.is_empty() {
        compile(&format!("{source}{CONST_TENSORS}{operators}{include_ours}"))?;
    }
    println!("include/cann.h agrees with the headers in {}", include.display());
    if !absent.is_empty() {
        println!("not in those headers, so not compared: {}", absent.join(", "));
    }
    Ok(())
}
