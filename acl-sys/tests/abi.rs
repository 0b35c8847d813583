//! Holds every declaration and constant to `abi.json`, which was extracted from Huawei's headers.

use acl_sys::{Operator, aclCANNPackageVersion};
use serde_json::Value;

const TYPES: &str = include_str!("../src/generated/types.rs");

fn abi() -> Value {
    serde_json::from_str(include_str!("abi.json")).unwrap()
}

/// How Rust spells a C type, without spaces or paths.
fn rust_type(c: &str) -> String {
    let c = c.trim();
    if let Some(pointee) = c.strip_suffix('*').map(str::trim) {
        return match (pointee.strip_suffix("const"), pointee.strip_prefix("const ")) {
            (Some(inner), _) => format!("*const{}", rust_type(inner)),
            (_, Some(inner)) if !inner.contains('*') => format!("*const{}", rust_type(inner)),
            _ => format!("*mut{}", rust_type(pointee)),
        };
    }
    match c.trim_start_matches("const ") {
        "size_t" => "usize".into(),
        "float" => "f32".into(),
        "double" => "f64".into(),
        name @ ("void" | "char" | "int") => format!("c_{name}"),
        name if name.ends_with("_t") => name.replace("uint", "u").replace("int", "i").replace("_t", ""),
        name => name.into(),
    }
}

fn plain(rust: &str) -> String {
    rust.replace(char::is_whitespace, "").replace("::core::ffi::", "")
}

/// The `(name, right-hand side)` of each generated item that starts with `keyword`.
fn items(keyword: &str) -> Vec<(&'static str, String)> {
    let texts = TYPES.split(keyword).skip(1).map(|text| text.split_once(';').unwrap().0);
    texts.map(|text| text.split_once('=').unwrap()).map(|(name, value)| (name.trim(), plain(value))).collect()
}

#[test]
fn functions_have_canns_prototypes() {
    macro_rules! list {
        ($(fn $name:ident($($param:ident: $type:ty),*) -> $returns:ty;)*) => {
            [$((stringify!($name), &[$((stringify!($param), stringify!($type))),*][..], stringify!($returns))),*]
        };
    }
    let abi = abi();
    for (name, params, returns) in acl_sys::for_each_function!(list) {
        let theirs = &abi["functions"][name];
        let expected: Vec<_> = (theirs["params"].as_array().unwrap_or_else(|| panic!("{name} is not CANN's")).iter())
            .map(|param| (param[0].as_str().unwrap(), rust_type(param[1].as_str().unwrap())))
            .collect();
        let params: &[(&str, &str)] = params;
        let ours: Vec<_> = params.iter().map(|(name, type_)| (name.trim_end_matches('_'), plain(type_))).collect();
        assert_eq!(ours, expected, "{name}");
        assert_eq!(plain(returns), rust_type(theirs["returns"].as_str().unwrap()), "{name}");
    }
}

#[test]
fn operators_list_the_parameters_of_phase_one() {
    let abi = abi();
    for operator in Operator::ALL {
        let theirs = abi["functions"][format!("{operator}GetWorkspaceSize")]["params"].as_array().unwrap();
        let ours = operator.params().iter().map(|param| param.name).chain(["workspaceSize", "executor"]);
        assert_eq!(ours.collect::<Vec<_>>(), theirs.iter().map(|param| param[0].as_str().unwrap()).collect::<Vec<_>>());
    }
}

#[test]
fn constants_have_canns_values() {
    let abi = abi();
    let constants = items("pub const ");
    assert!(constants.len() > 50);
    for (declaration, value) in constants {
        let (name, type_) = declaration.split_once(": ").unwrap();
        let table = abi["enums"].get(type_).unwrap_or(&abi["constants"]);
        assert_eq!(table[name].to_string(), value, "{name}");
    }
}

#[test]
fn types_have_canns_layout() {
    let abi = abi();
    let aliases = items("pub type ");
    assert!(aliases.len() > 10);
    for (name, ours) in aliases {
        match abi["typedefs"][name].as_str() {
            Some(theirs) => assert_eq!(ours, rust_type(theirs), "{name}"),
            None => assert!(abi["enums"].get(name).is_some() && ["c_int", "c_uint"].contains(&&*ours), "{name}"),
        }
    }
    assert_eq!(abi["struct_sizes"]["aclCANNPackageVersion"], size_of::<aclCANNPackageVersion>());
    assert_eq!(abi["struct_sizes"]["HcclRootInfo"], size_of::<acl_sys::HcclRootInfo>());
    assert_eq!(abi["struct_sizes"]["HcclConfigValue"], size_of::<acl_sys::HcclConfigValue>());
    assert_eq!(abi["struct_sizes"]["HcclCommConfig"], size_of::<acl_sys::HcclCommConfig>());
    let field = |field: &Value| {
        let (name, c) = (field[0].as_str().unwrap(), field[1].as_str().unwrap());
        match c.strip_prefix("char[") {
            Some(length) => format!("pub{name}:[c_char;{}usize],", length.trim_end_matches(']')),
            None => format!("pub{name}:{},", rust_type(c)),
        }
    };
    for name in ["aclCANNPackageVersion", "HcclCommConfig"] {
        let fields: String = abi["structs"][name].as_array().unwrap().iter().map(field).collect();
        assert!(plain(TYPES).contains(&format!("{name}{{{fields}}}")), "{name}");
    }
}
