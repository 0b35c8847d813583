//! Finds an installed CANN and opens its libraries.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::{env, fs};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY, RTLD_LOCAL};

use crate::Api;

const SYSTEM_ROOTS: [&str; 3] =
    ["/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest", "/usr/local/Ascend/nnrt/latest"];
/// Where the installer puts CANN for a user other than root.
const USER_ROOTS: [&str; 2] = ["Ascend/cann", "Ascend/ascend-toolkit/latest"];
/// The split layout's operator libraries, in load order: the others link to the first.
const SPLIT_OPERATORS: [&str; 3] = ["libopapi_math.so", "libopapi_nn.so", "libopapi_transformer.so"];
/// All operators in one library. Newer releases keep it beside the split ones, deprecated.
const CLASSIC_OPERATORS: &str = "libopapi.so";
const HCCL: &str = "libhccl.so";
/// Exported by the library that `scripts/install-cpu-cann` installs, and by no real CANN.
const CPU_MARKER: &str = "aclCpuDeviceMarker";

/// Why CANN could not be loaded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// No folder that was searched holds the runtime library.
    #[error(
        "CANN was not found: there is no lib64/libacl_rt.so or lib64/libascendcl.so in {}; install CANN and source its \
         set_env.sh, which sets ASCEND_HOME_PATH",
        searched.iter().map(|root| root.display().to_string()).collect::<Vec<_>>().join(", ")
    )]
    #[non_exhaustive]
    NotFound {
        /// The folders, in the order tried.
        searched: Vec<PathBuf>,
    },
    /// The installation lacks a library.
    #[error("CANN in {} has no {library}; install the toolkit and the kernels (ops) package for your chip", root.display())]
    #[non_exhaustive]
    Incomplete {
        /// The installation.
        root: PathBuf,
        /// The file's name.
        library: &'static str,
    },
    /// The dynamic loader refused a library.
    #[error(
        "cannot load {}: {reason}; check that the Ascend driver is installed and that CANN's set_env.sh was sourced \
         before this process started",
        path.display()
    )]
    #[non_exhaustive]
    Open {
        /// The library.
        path: PathBuf,
        /// The loader's message.
        reason: String,
    },
}

/// A loaded CANN installation. Its libraries are never closed, since CANN's own threads keep running in them.
#[derive(Clone, Debug)]
pub struct Cann {
    api: Api,
    root: PathBuf,
    libraries: Vec<PathBuf>,
    is_cpu_device: bool,
    hccl_problem: Option<String>,
}

impl Cann {
    /// Loads the installation that `ASCEND_HOME_PATH` names. Without that variable it takes the first of the usual
    /// install places, then `last_resort`.
    ///
    /// # Errors
    /// If none of them holds CANN, or as [`load_from`](Self::load_from).
    pub fn load(last_resort: Option<&Path>) -> Result<Self, LoadError> {
        let searched: Vec<PathBuf> = match env::var_os("ASCEND_HOME_PATH").filter(|home| !home.is_empty()) {
            Some(home) => vec![home.into()],
            None => {
                let user = env::home_dir().into_iter().flat_map(|home| USER_ROOTS.map(|root| home.join(root)));
                SYSTEM_ROOTS.into_iter().map(PathBuf::from).chain(user).chain(last_resort.map(Into::into)).collect()
            }
        };
        match searched.iter().find(|root| runtime_library(root).is_some()) {
            Some(root) => Self::load_from(root),
            None => Err(LoadError::NotFound { searched }),
        }
    }

    /// Loads the installation in `root`, which runs the code of its libraries. They are trusted to be CANN's, as any
    /// library that a program links is trusted.
    ///
    /// # Errors
    /// If a library other than HCCL's is missing or does not load.
    pub fn load_from(root: &Path) -> Result<Self, LoadError> {
        let mut libraries = libraries_in_load_order(root)?;
        // The operator libraries expect the runtime and nnopbase in the global scope, as under torch_npu.
        let scope = |index| if index < 2 { RTLD_GLOBAL } else { RTLD_LOCAL };
        let opened = libraries.iter().enumerate().map(|(index, path)| open(path, scope(index)));
        let mut opened = opened.collect::<Result<Vec<_>, _>>()?;
        // One card needs no collectives, so it must not fail for want of them.
        let hccl = library(root, HCCL).ok_or_else(|| LoadError::Incomplete { root: root.into(), library: HCCL });
        let hccl_problem = match hccl.and_then(|path| Ok((open(&path, RTLD_LOCAL)?, path))) {
            Ok((library, path)) => {
                opened.push(library);
                libraries.push(path);
                None
            }
            Err(error) => Some(error.to_string()),
        };
        // SAFETY: the prototypes are checked against CANN's headers, and the libraries stay open.
        let resolve = |opened: &[ManuallyDrop<Library>]| unsafe {
            Api::resolve(|name| opened.iter().find_map(|library| address(library, name)))
        };
        let mut api = resolve(&opened);
        // Huawei does not support linking both layouts, so as in op-plugin this is the last resort for each symbol.
        if api.missing().iter().any(|name| name.starts_with("aclnn"))
            && let Some(path) = classic_operators(root).filter(|path| !libraries.contains(path))
            && let Ok(library) = open(&path, RTLD_LOCAL)
        {
            opened.push(library);
            libraries.push(path);
            api = resolve(&opened);
        }
        let is_cpu_device = address(&opened[0], CPU_MARKER).is_some();
        Ok(Self { api, root: root.into(), libraries, is_cpu_device, hccl_problem })
    }

    /// The address of any function, declared in [`Api`] or not. It is looked for in the libraries that were opened, in
    /// every other `lib64/libopapi_*.so` and then in `libopapi.so`. One that does not load is passed over.
    pub fn symbol(&self, name: &str) -> Option<*const c_void> {
        let is_split = |file: &str| file.starts_with("libopapi_") && file.ends_with(".so");
        let entries = fs::read_dir(self.root.join("lib64")).into_iter().flatten().flatten();
        let mut split: Vec<_> =
            entries.filter(|entry| is_split(&entry.file_name().to_string_lossy())).map(|entry| entry.path()).collect();
        split.sort();
        let opened = self.libraries.iter().filter(|path| !path.ends_with(CLASSIC_OPERATORS)).cloned();
        // Opening a library again only gives its handle, and leaves its scope as it is.
        let mut paths = opened.chain(split).chain(classic_operators(&self.root));
        paths.find_map(|path| address(&*open(&path, RTLD_LOCAL).ok()?, name))
    }

    /// Its entry points.
    pub fn api(&self) -> &Api {
        &self.api
    }

    /// The installation's folder.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The files that were opened, in order.
    pub fn libraries(&self) -> &[PathBuf] {
        &self.libraries
    }

    /// Whether these libraries are the CPU device under CANN's names, so that nothing runs on a card.
    pub fn is_cpu_device(&self) -> bool {
        self.is_cpu_device
    }

    /// Why `libhccl.so` was not opened, if it was not. The table then has no collectives.
    pub fn hccl_problem(&self) -> Option<&str> {
        self.hccl_problem.as_deref()
    }
}

pub(crate) fn open(path: &Path, scope: c_int) -> Result<ManuallyDrop<Library>, LoadError> {
    // SAFETY: the file is CANN's by its place and name, and CANN's initialisers have no preconditions.
    unsafe { Library::open(Some(path), RTLD_LAZY | scope) }.map(ManuallyDrop::new).map_err(|error| {
        let reason = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
        LoadError::Open { path: path.into(), reason }
    })
}

pub(crate) fn address(library: &Library, name: &str) -> Option<*const c_void> {
    // SAFETY: the symbol is only read as an address.
    unsafe { library.get::<*const c_void>(name) }.ok().map(|symbol| *symbol).filter(|address| !address.is_null())
}

/// Only `lib64` itself is searched: `lib64/stub` and `devlib` hold link-time stubs of the same names.
fn library(root: &Path, name: &str) -> Option<PathBuf> {
    Some(root.join("lib64").join(name)).filter(|path| path.is_file())
}

fn runtime_library(root: &Path) -> Option<PathBuf> {
    library(root, "libacl_rt.so").or_else(|| library(root, "libascendcl.so"))
}

fn classic_operators(root: &Path) -> Option<PathBuf> {
    let package = root.join("opp/built-in/op_impl/ai_core/tbe/op_api/lib/linux").join(env::consts::ARCH);
    library(root, CLASSIC_OPERATORS).or(Some(package.join(CLASSIC_OPERATORS)).filter(|path| path.is_file()))
}

fn libraries_in_load_order(root: &Path) -> Result<Vec<PathBuf>, LoadError> {
    let incomplete = |library| LoadError::Incomplete { root: root.into(), library };
    let mut libraries = vec![
        runtime_library(root).ok_or_else(|| LoadError::NotFound { searched: vec![root.into()] })?,
        library(root, "libnnopbase.so").ok_or_else(|| incomplete("libnnopbase.so"))?,
    ];
    let split: Vec<PathBuf> = SPLIT_OPERATORS.iter().filter_map(|name| library(root, name)).collect();
    if split.is_empty() {
        libraries.push(classic_operators(root).ok_or_else(|| incomplete("libopapi.so or libopapi_*.so"))?);
    }
    libraries.extend(split);
    Ok(libraries)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn install(files: &[&str]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for file in files {
            let path = root.path().join("lib64").join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "not a library").unwrap();
        }
        root
    }

    fn chosen(files: &[&str]) -> Result<Vec<String>, LoadError> {
        let libraries = libraries_in_load_order(install(files).path())?;
        Ok(libraries.iter().map(|path| path.file_name().unwrap().to_string_lossy().into()).collect())
    }

    #[test]
    fn classic_layout_has_one_operator_library_in_either_place() {
        let classic = ["libascendcl.so", "libnnopbase.so", "libopapi.so"];
        assert_eq!(chosen(&classic).unwrap(), classic);
        let packaged =
            format!("../opp/built-in/op_impl/ai_core/tbe/op_api/lib/linux/{}/libopapi.so", env::consts::ARCH);
        assert_eq!(chosen(&["libascendcl.so", "libnnopbase.so", &packaged]).unwrap(), classic);
    }

    #[test]
    fn split_layout_does_not_start_with_the_deprecated_libraries() {
        let split = ["libacl_rt.so", "libnnopbase.so", "libopapi_math.so", "libopapi_nn.so", "libopapi_transformer.so"];
        assert_eq!(chosen(&[&split[..], &["libascendcl.so", "libopapi.so"]].concat()).unwrap(), split);
    }

    #[test]
    fn stubs_and_partial_installations_are_refused() {
        assert!(matches!(chosen(&["stub/libascendcl.so"]), Err(LoadError::NotFound { .. })));
        let error = chosen(&["libascendcl.so", "libnnopbase.so"]).unwrap_err();
        assert!(error.to_string().contains("has no libopapi.so"), "{error}");
    }

    #[test]
    fn a_library_that_does_not_load_is_named() {
        let root = install(&["libascendcl.so", "libnnopbase.so", "libopapi.so"]);
        let error = Cann::load_from(root.path()).unwrap_err().to_string();
        assert!(error.contains("libascendcl.so") && error.contains("set_env.sh"), "{error}");
    }
}
