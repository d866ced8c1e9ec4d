//! Finds and calls NVRTC, NVIDIA's run-time compiler, which does not come with the driver.
//!
//! cudarc's own loader is tied to one CUDA version and searches only the system's folders.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use libloading::Library;

/// File names, by CUDA major version.
const NAMES: [(u32, &str); 2] = if cfg!(windows) {
    [(13, "nvrtc64_130_0.dll"), (12, "nvrtc64_120_0.dll")]
} else {
    [(13, "libnvrtc.so.13"), (12, "libnvrtc.so.12")]
};

/// Where toolkits and conda keep libraries, from their prefix.
const TOOLKIT_FOLDERS: &[&str] = &["", "lib64", "lib", "bin", "bin/x64", "Library/bin"];

/// Where the `nvidia-cuda-nvrtc` wheels keep them, from a folder of Python packages.
const WHEEL_FOLDERS: &[&str] = &[
    "nvidia/cu13/lib",
    "nvidia/cuda_nvrtc/lib",
    "nvidia/cu13/bin/x86_64",
    "nvidia/cuda_nvrtc/bin",
];

type Program = *mut c_void;
type Strings = *const *const c_char;

/// The loaded compiler. Several threads may compile at once.
pub struct Nvrtc {
    library: Library,
    _builtins: Option<Library>,
    pub version: (c_int, c_int),
}

impl Nvrtc {
    /// Loads the first NVRTC, up to CUDA `newest`, that can compile for `architecture`, from under
    /// `roots` or else the system's folders. The error says how to get one.
    pub fn find(roots: &[PathBuf], newest: u32, architecture: u32) -> Result<Self, String> {
        let roots = roots.iter().map(PathBuf::as_path).chain([Path::new("/usr/local/cuda")]);
        let folders: Vec<_> = roots.flat_map(library_folders).collect();
        let names = || file_names(newest);
        let in_folders = folders.iter().flat_map(|folder| names().map(|name| folder.join(name)));
        let paths = in_folders.filter(|path| path.is_file()).chain(names().map(PathBuf::from));
        let found = paths.filter_map(|path| {
            let compiler = Self::load(&path)?;
            let (version, architectures) = (compiler.version, compiler.architectures()?);
            Some(Found { compiler, path, version, architectures })
        });
        choose(found, newest, architecture)
    }

    fn load(path: &Path) -> Option<Self> {
        // NVRTC opens its built-ins by bare name, which outside the system's folders only finds a
        // library that is loaded already.
        let builtins = entries(path.parent()?).find(|entry| {
            let name = entry.file_name().unwrap_or_default().to_string_lossy();
            name.contains("nvrtc-builtins") && !name.contains(".alt") && !name.contains("static")
        });
        let mut version = (0, 0);
        // SAFETY: these are NVIDIA's libraries, and the signature is the one in nvrtc.h.
        unsafe {
            let _builtins = builtins.and_then(|builtins| Library::new(builtins.as_os_str()).ok());
            let library = Library::new(path.as_os_str()).ok()?;
            type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
            library.get::<Version>("nvrtcVersion").ok()?(&mut version.0, &mut version.1);
            Some(Self { library, _builtins, version })
        }
    }

    /// The compute capabilities that it compiles for, as in `sm_90`.
    fn architectures(&self) -> Option<Vec<u32>> {
        type Get = unsafe extern "C" fn(*mut c_int) -> c_int;
        let mut count = 0;
        // SAFETY: the signatures are those in nvrtc.h, and the buffer has the length that it asked for.
        unsafe {
            let counted = self.symbol::<Get>("nvrtcGetNumSupportedArchs").ok()?(&mut count) == 0;
            let mut all = vec![0_u32; count as usize];
            let list = self.symbol::<Get>("nvrtcGetSupportedArchs").ok()?;
            (counted && list(all.as_mut_ptr().cast()) == 0).then_some(all)
        }
    }

    /// Compiles to machine code, since an older driver refuses a newer NVRTC's PTX. `headers` are
    /// names and contents. The error is the compiler's log.
    pub fn compile(
        &self,
        source: &str,
        headers: &[(&str, &str)],
        target: &str,
    ) -> Result<Vec<u8>, String> {
        type Create = unsafe extern "C" fn(
            *mut Program,
            *const c_char,
            *const c_char,
            c_int,
            Strings,
            Strings,
        ) -> c_int;
        type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
        type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

        let architecture = format!("--gpu-architecture={target}");
        let source = CStrings::new([source, "variant.cu"]);
        let options = CStrings::new([architecture.as_str(), "--std=c++17", "-default-device"]);
        let names = CStrings::new(headers.iter().map(|header| header.0));
        let contents = CStrings::new(headers.iter().map(|header| header.1));
        let mut program = null_mut();
        // SAFETY: the signatures are those in nvrtc.h, and every string outlives the program.
        unsafe {
            let (create, compile, destroy) = (
                self.symbol::<Create>("nvrtcCreateProgram")?,
                self.symbol::<Compile>("nvrtcCompileProgram")?,
                self.symbol::<Destroy>("nvrtcDestroyProgram")?,
            );
            let (text, name) = (source.pointers[0], source.pointers[1]);
            if create(&mut program, text, name, names.len(), contents.start(), names.start()) != 0 {
                return Err("NVRTC could not start a program".into());
            }
            let result = match compile(program, options.len(), options.start()) {
                0 => self.fetch(program, "nvrtcGetCUBIN"),
                _ => self.fetch(program, "nvrtcGetProgramLog").and_then(|log| {
                    Err(String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).into())
                }),
            };
            destroy(&mut program);
            result
        }
    }

    /// Calls `{getter}Size`, then `getter`.
    unsafe fn fetch(&self, program: Program, getter: &str) -> Result<Vec<u8>, String> {
        type Size = unsafe extern "C" fn(Program, *mut usize) -> c_int;
        type Get = unsafe extern "C" fn(Program, *mut u8) -> c_int;
        let mut size = 0;
        // SAFETY: the signatures are those in nvrtc.h, and the buffer has the size that it asked for.
        unsafe {
            let sized = self.symbol::<Size>(&format!("{getter}Size"))?(program, &mut size) == 0;
            let mut bytes = vec![0; size];
            let filled = sized && self.symbol::<Get>(getter)?(program, bytes.as_mut_ptr()) == 0;
            if filled { Ok(bytes) } else { Err(format!("{getter} failed")) }
        }
    }

    unsafe fn symbol<T: Copy>(&self, name: &str) -> Result<T, String> {
        // SAFETY: the caller names the symbol's true type.
        unsafe { self.library.get::<T>(name) }
            .map(|symbol| *symbol)
            .map_err(|error| error.to_string())
    }
}

/// An NVRTC that was found, and what decides whether it will do.
struct Found<T> {
    compiler: T,
    path: PathBuf,
    version: (c_int, c_int),
    architectures: Vec<u32>,
}

/// Takes the first that knows the card. Each other one is unloaded before the next is loaded.
fn choose<T>(
    found: impl Iterator<Item = Found<T>>,
    newest: u32,
    architecture: u32,
) -> Result<T, String> {
    let mut passed_over = BTreeMap::new();
    for Found { compiler, path, version: (major, minor), architectures } in found {
        if architectures.contains(&architecture) {
            return Ok(compiler);
        }
        let description = || format!("{major}.{minor} at {}", path.display());
        passed_over.entry((major, minor)).or_insert_with(description);
    }
    let problem = match Vec::from_iter(passed_over.into_values()).join(", ") {
        none if none.is_empty() => "NVRTC, which compiles the kernels, was not found".into(),
        list => format!("this card (sm_{architecture}) is unknown to NVRTC {list}"),
    };
    let wheel = if newest >= 13 { "nvidia-cuda-nvrtc" } else { "nvidia-cuda-nvrtc-cu12" };
    Err(format!(
        "{problem}; run `pip install --upgrade {wheel}`, or install a current CUDA toolkit, or set \
         QUANTMILL_NVRTC to the folder that has {}",
        file_names(newest).collect::<Vec<_>>().join(" or ")
    ))
}

/// Those that a driver for CUDA `newest` can use, the newest first.
fn file_names(newest: u32) -> impl Iterator<Item = &'static str> {
    NAMES.into_iter().filter(move |&(major, _)| major <= newest).map(|(_, name)| name)
}

/// An array of C strings.
struct CStrings {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let owned: Vec<_> =
            texts.into_iter().map(|text| CString::new(text).unwrap_or_default()).collect();
        Self { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned }
    }

    fn len(&self) -> c_int {
        self.pointers.len() as c_int
    }

    fn start(&self) -> Strings {
        self.pointers.as_ptr()
    }
}

/// The folders under a toolkit, conda or Python prefix that may hold NVRTC.
fn library_folders(root: &Path) -> Vec<PathBuf> {
    let is_python = |folder: &PathBuf| {
        folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with("python3"))
    };
    let pythons = entries(&root.join("lib")).filter(is_python).chain([root.join("Lib")]);
    let packages =
        pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
    let wheels =
        packages.flat_map(|packages| WHEEL_FOLDERS.iter().map(move |folder| packages.join(folder)));
    TOOLKIT_FOLDERS.iter().map(|folder| root.join(folder)).chain(wheels).collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn toolkits_conda_and_both_wheels_are_searched() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(root.path().join("lib/python3.12")).unwrap();
        let folders = library_folders(root.path());
        for folder in [
            "lib64",
            "lib",
            "lib/python3.12/site-packages/nvidia/cu13/lib",
            "lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib",
        ] {
            assert!(folders.contains(&root.path().join(folder)), "{folder}");
        }
    }

    #[test]
    fn a_missing_compiler_says_how_to_get_one() {
        let reason = Nvrtc::find(&[], 11, 80).err().unwrap();
        assert!(reason.contains("pip install --upgrade nvidia-cuda-nvrtc-cu12"), "{reason}");
    }

    #[test]
    fn a_compiler_that_does_not_know_the_card_is_passed_over() {
        let found = |(minor, newest)| Found {
            compiler: minor,
            path: "/cuda".into(),
            version: (12, minor),
            architectures: vec![80, newest],
        };
        let both = || [(6, 90), (8, 120)].into_iter().map(found);
        assert_eq!(choose(both(), 12, 80), Ok(6));
        assert_eq!(choose(both(), 12, 120), Ok(8));
        let reason = choose(both().take(1), 12, 120).unwrap_err();
        let start =
            "this card (sm_120) is unknown to NVRTC 12.6 at /cuda; run `pip install --upgrade";
        assert!(reason.starts_with(start), "{reason}");
    }
}
