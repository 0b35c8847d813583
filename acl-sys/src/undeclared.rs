//! Operators that this crate does not declare: finding one by name, and calling it without its prototype.

use std::ffi::c_void;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs, mem};

use libloading::os::unix::RTLD_LOCAL;

use crate::load::{address, open};
use crate::{LaunchFn, RawArg, aclOpExecutor, aclnnStatus};

/// Both phases of an operator whose parameters only its caller knows.
#[derive(Clone, Copy, Debug)]
pub struct Undeclared {
    plan: unsafe extern "C" fn(),
    /// Phase two.
    pub launch: LaunchFn,
}

/// What `plan` passes at most. Both ABIs have eight registers for floats.
const FLOATS: usize = 8;
const WORDS: usize = 64;

impl Undeclared {
    /// The operator called `name`, if `lookup` finds both of its symbols.
    ///
    /// # Safety
    /// An address must stay valid for ever, and be that of the phase that its name says.
    pub unsafe fn resolve(name: &str, lookup: impl Fn(&str) -> Option<*const c_void>) -> Option<Self> {
        let (plan, launch) = (lookup(&format!("{name}GetWorkspaceSize"))?, lookup(name)?);
        // SAFETY: the caller's promise, and every phase two has one prototype.
        unsafe {
            Some(Self {
                plan: mem::transmute::<*const c_void, unsafe extern "C" fn()>(plan),
                launch: mem::transmute::<*const c_void, LaunchFn>(launch),
            })
        }
    }

    /// Looks in the installed custom packages, in op-plugin's order. Also says why any was passed over.
    pub fn in_custom_packages(name: &str) -> (Option<Self>, Vec<String>) {
        let mut problems = Vec::new();
        let found = custom_libraries().iter().find_map(|path| {
            let library = check_owner(path).and_then(|()| open(path, RTLD_LOCAL).map_err(|error| error.to_string()));
            let library = library.map_err(|problem| problems.push(problem)).ok()?;
            // SAFETY: the library stays open, and a package names its functions as CANN does.
            unsafe { Self::resolve(name, |symbol| address(&library, symbol)) }
        });
        (found, problems)
    }

    /// Calls phase one. `None`, with no call made, for more than 8 floats or 62 other arguments, or on a platform other
    /// than x86-64 and AArch64 Linux.
    ///
    /// On those, floats fill registers of their own, and every other argument takes one word, in a register or else on
    /// the stack. A function reads only the bits and the places that it has parameters for, and the caller clears the
    /// stack. So one prototype with all the places serves for any.
    ///
    /// # Safety
    /// `args` must be of the kinds that the operator's prototype has, with null or live pointers.
    pub unsafe fn plan(
        &self,
        args: &[RawArg],
        workspace_size: &mut u64,
        executor: &mut *mut aclOpExecutor,
    ) -> Option<aclnnStatus> {
        if !cfg!(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))) {
            return None;
        }
        let (mut floats, mut words) = ([0.0; FLOATS], [0; WORDS]);
        let (mut float_places, mut word_places) = (floats.iter_mut(), words.iter_mut());
        for &arg in args {
            match arg {
                RawArg::Float(value) => *float_places.next()? = value,
                RawArg::Single(value) => *float_places.next()? = f64::from_bits(value.to_bits().into()),
                RawArg::Unset => *word_places.next()? = 0,
                RawArg::Int(value) => *word_places.next()? = value as usize,
                RawArg::Bool(value) => *word_places.next()? = value.into(),
                RawArg::Tensor(pointer) => *word_places.next()? = pointer.expose_provenance(),
                RawArg::TensorList(pointer) => *word_places.next()? = pointer.expose_provenance(),
                RawArg::IntArray(pointer) => *word_places.next()? = pointer.expose_provenance(),
                RawArg::FloatArray(pointer) => *word_places.next()? = pointer.expose_provenance(),
                RawArg::BoolArray(pointer) => *word_places.next()? = pointer.expose_provenance(),
                RawArg::Scalar(pointer) => *word_places.next()? = pointer.expose_provenance(),
                RawArg::Str(pointer) => *word_places.next()? = pointer.expose_provenance(),
            }
        }
        *word_places.next()? = (&raw mut *workspace_size).expose_provenance();
        *word_places.next()? = (&raw mut *executor).expose_provenance();

        macro_rules! call {
            ([$($float:literal)*] [$($word:literal)*]) => {{
                type Any = unsafe extern "C" fn($(call!($float: f64),)* $(call!($word: usize)),*) -> aclnnStatus;
                mem::transmute::<unsafe extern "C" fn(), Any>(self.plan)($(floats[$float],)* $(words[$word]),*)
            }};
            ($index:literal: $type:ty) => { $type };
        }
        // SAFETY: the caller vouches for the kinds and pointers, and the ABI puts each where the operator looks for it.
        Some(unsafe {
            call!([0 1 2 3 4 5 6 7] [
                0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31
                32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63
            ])
        })
    }
}

fn custom_libraries() -> Vec<PathBuf> {
    let [listed, opp] = ["ASCEND_CUSTOM_OPP_PATH", "ASCEND_OPP_PATH"].map(|name| env::var_os(name).unwrap_or_default());
    libraries_of(env::split_paths(&listed), Path::new(&opp))
}

/// The libraries of the `listed` packages, and then of those installed into the operator package `opp`.
fn libraries_of(listed: impl Iterator<Item = PathBuf>, opp: &Path) -> Vec<PathBuf> {
    // An empty entry must not come to mean the working directory.
    let is_set = |path: &Path| !path.as_os_str().is_empty();
    let vendors = opp.join("vendors");
    let settings =
        is_set(opp).then(|| fs::read_to_string(vendors.join("config.ini")).ok()).flatten().unwrap_or_default();
    let installed = settings.lines().find_map(|line| line.strip_prefix("load_priority=")).unwrap_or_default();
    let installed = installed.split_terminator(',').map(|vendor| vendors.join(vendor.trim()));
    let packages = listed.filter(|package| is_set(package)).chain(installed);
    packages.map(|package| package.join("op_api/lib/libcust_opapi.so")).filter(|library| library.is_file()).collect()
}

/// As op-plugin does, trusts only the user's own code and root's.
fn check_owner(library: &Path) -> Result<(), String> {
    unsafe extern "C" {
        safe fn getuid() -> u32;
    }
    match fs::metadata(library).map(|metadata| metadata.uid()) {
        Ok(owner) if owner == 0 || owner == getuid() => Ok(()),
        Ok(_) => Err(format!("{} belongs to another user; install the package as yourself or root", library.display())),
        Err(error) => Err(format!("cannot read {}: {error}", library.display())),
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::{CStr, c_char};
    use std::ptr;

    use super::*;

    /// Has more integers than there are registers, of several widths, with floats among them.
    #[allow(clippy::too_many_arguments)]
    unsafe extern "C" fn mixed(
        a: i64,
        b: f32,
        c: i8,
        d: *const c_char,
        e: f64,
        f: bool,
        g: i32,
        h: i64,
        i: i64,
        j: *const c_void,
        k: i8,
        l: bool,
        m: f32,
        n: i32,
        size: *mut u64,
        executor: *mut *mut aclOpExecutor,
    ) -> aclnnStatus {
        // SAFETY: the test passes a C string, and `plan` two live places.
        let d = unsafe {
            (*size, *executor) = (77, ptr::without_provenance_mut(88));
            CStr::from_ptr(d)
        };
        let integers = [a, c.into(), g.into(), h, i, k.into(), n.into()];
        let is_right = integers == [i64::MIN, -2, -3, 4, 5, -6, -7] && (b, e, m) == (0.5, -1e300, 3.25);
        i32::from(!(is_right && d == c"TND" && f && !l && j.is_null()))
    }

    #[test]
    fn every_kind_of_argument_arrives_in_its_place() {
        use RawArg::*;
        // SAFETY: phase two is never called.
        let operator = unsafe { Undeclared::resolve("aclnnMixed", |_| Some(mixed as *const c_void)) }.unwrap();
        let (mut size, mut executor) = (0, ptr::null_mut());
        let first = [Int(i64::MIN), Single(0.5), Int(-2), Str(c"TND".as_ptr()), Float(-1e300), Bool(true), Int(-3)];
        let args = [first, [Int(4), Int(5), Unset, Int(-6), Bool(false), Single(3.25), Int(-7)]].concat();
        // SAFETY: the first are `mixed`'s arguments, and with too many no call is made.
        unsafe {
            assert_eq!(operator.plan(&args, &mut size, &mut executor), Some(0));
            assert_eq!(operator.plan(&[Float(0.0); 9], &mut size, &mut executor), None);
            assert_eq!(operator.plan(&[Unset; 63], &mut size, &mut executor), None);
        }
        assert_eq!((size, executor.addr()), (77, 88));
    }

    #[test]
    fn listed_packages_come_before_installed_ones_in_their_priority() {
        let root = tempfile::tempdir().unwrap();
        let expected =
            ["own", "vendors/b", "vendors/a"].map(|name| root.path().join(name).join("op_api/lib/libcust_opapi.so"));
        for library in &expected {
            fs::create_dir_all(library.parent().unwrap()).unwrap();
            fs::write(library, "").unwrap();
        }
        fs::write(root.path().join("vendors/config.ini"), "# x\r\nload_priority=b,gone,a\r\n").unwrap();
        let listed = [root.path().join("absent"), PathBuf::new(), root.path().join("own")];
        assert_eq!(libraries_of(listed.into_iter(), root.path()), expected);
    }
}
