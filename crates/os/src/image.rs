//! An executable or a shared library, as it is loaded in memory.
//!
//! `dlsym` and `dladdr` wait while any thread's `dlopen` runs constructors, and those may be waiting
//! for us. So symbols are read from the image itself.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::{iter, mem, slice};

use libc::{Elf64_Ehdr, Elf64_Phdr, Elf64_Sym};

const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_SONAME: usize = 14;
const DT_GNU_HASH: usize = 0x6fff_fef5;

/// An ELF object that stays loaded for `'a`.
#[derive(Clone, Copy)]
pub struct Image<'a> {
    bias: usize,
    /// The path that it was loaded by. The program's is empty.
    pub path: &'a CStr,
    headers: &'a [Elf64_Phdr],
}

/// The public part of `struct link_map`.
#[repr(C)]
struct LinkMap {
    bias: usize,
    path: *const c_char,
}

/// `struct dl_find_object`.
#[repr(C)]
struct Object {
    flags: u64,
    start: *const Elf64_Ehdr,
    end: usize,
    link_map: *const LinkMap,
    rest: [usize; 8],
}

type FindObject = unsafe extern "C" fn(usize, *mut Object) -> c_int;

impl<'a> Image<'a> {
    /// Calls `test` for each loaded image until it returns a result. No image is unloaded meanwhile,
    /// but any may be afterwards, so the result cannot borrow from one:
    ///
    /// ```compile_fail
    /// let path = ebbtide_os::Image::find(|image| Some(image.path));
    /// ```
    pub fn find<T>(test: impl FnMut(Image<'_>) -> Option<T>) -> Option<T> {
        // SAFETY: `test` accepts any lifetime, so it cannot keep an image.
        unsafe { Self::find_unbounded(test) }
    }

    /// # Safety
    /// An image that `test` keeps must stay loaded for `'a`.
    unsafe fn find_unbounded<T>(mut test: impl FnMut(Self) -> Option<T>) -> Option<T> {
        type Visit<'v, 'a> = &'v mut dyn FnMut(Image<'a>) -> bool;
        unsafe extern "C" fn each(
            info: *mut libc::dl_phdr_info,
            _: usize,
            visit: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader describes a loaded object, and `visit` is the one passed below.
            unsafe {
                let info = &*info;
                let image = Image {
                    bias: info.dlpi_addr as usize,
                    path: CStr::from_ptr(info.dlpi_name),
                    headers: slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()),
                };
                (*visit.cast::<Visit>())(image).into()
            }
        }
        let mut answer = None;
        let mut visit: Visit = &mut |image| {
            answer = test(image);
            answer.is_some()
        };
        // SAFETY: `each` gets the type that it expects.
        unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
        answer
    }

    /// The image that contains `address`.
    ///
    /// # Safety
    /// It must stay loaded for `'a`.
    pub unsafe fn at(address: usize) -> Option<Self> {
        // From glibc 2.35 on, this takes no lock at all.
        static FIND_OBJECT: OnceLock<Option<usize>> = OnceLock::new();
        if FIND_OBJECT.get().is_none() {
            _ = FIND_OBJECT.set(Self::find(|image| {
                Some(image.symbol(c"_dl_find_object")?.start)
            }));
        }
        if let Some(&Some(find_object)) = FIND_OBJECT.get() {
            // SAFETY: glibc's signature and layouts. An object's first segment is readable, and if
            // it has the file's header then the program headers follow.
            unsafe {
                let mut object: Object = mem::zeroed();
                if mem::transmute::<usize, FindObject>(find_object)(address, &mut object) != 0 {
                    return None;
                }
                let (header, map) = (object.start.read_unaligned(), &*object.link_map);
                if header.e_ident.starts_with(b"\x7fELF")
                    && header.e_phoff == header.e_ehsize.into()
                {
                    return Some(Image {
                        bias: map.bias,
                        path: CStr::from_ptr(map.path),
                        headers: slice::from_raw_parts(
                            object.start.add(1).cast(),
                            header.e_phnum.into(),
                        ),
                    });
                }
            }
        }
        // SAFETY: the caller's promise covers the one image that is kept.
        unsafe { Self::find_unbounded(|image| image.contains(address).then_some(image)) }
    }

    /// What to add to an address in the file to get the one in memory.
    pub fn bias(&self) -> usize {
        self.bias
    }

    fn ranges(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        let headers = self.headers.iter().filter(move |h| h.p_type == kind);
        headers.map(|header| {
            let start = self.bias.wrapping_add(header.p_vaddr as usize);
            start..start + header.p_memsz as usize
        })
    }

    /// The addresses of its loaded segments. They usually differ between two builds of a library.
    pub fn layout(&self) -> Vec<Range<usize>> {
        self.ranges(libc::PT_LOAD).collect()
    }

    /// Whether `address` is in one of its segments.
    pub fn contains(&self, address: usize) -> bool {
        self.bytes_from(address).is_some()
    }

    /// From `address` to the end of its segment.
    pub fn bytes_from(&self, address: usize) -> Option<&[u8]> {
        let segment = self.ranges(libc::PT_LOAD).find(|r| r.contains(&address))?;
        // SAFETY: the segment is mapped.
        Some(unsafe { slice::from_raw_parts(address as *const u8, segment.end - address) })
    }

    /// The first segment of this `PT_` type.
    pub fn segment(&self, kind: u32) -> Option<&[u8]> {
        let range = self.ranges(kind).next()?;
        self.bytes_from(range.start)?.get(..range.len())
    }

    fn dynamic_entry(&self, tag: usize) -> Option<usize> {
        let mut entries = self.segment(libc::PT_DYNAMIC)?.chunks_exact(16);
        let entry = entries.find(|entry| entry[..8] == tag.to_ne_bytes())?;
        Some(usize::from_ne_bytes(entry[8..].try_into().ok()?))
    }

    fn table(&self, tag: usize) -> Option<&[u8]> {
        let address = self.dynamic_entry(tag)?;
        // The loader adds the bias in place, unless the segment is read-only.
        (self.bytes_from(address)).or_else(|| self.bytes_from(address.wrapping_add(self.bias)))
    }

    /// The name that programs link to it by, such as `libc.so.6`, whatever its file is called.
    pub fn soname(&self) -> Option<&CStr> {
        let name = self
            .table(DT_STRTAB)?
            .get(self.dynamic_entry(DT_SONAME)?..)?;
        CStr::from_bytes_until_nul(name).ok()
    }

    /// A word of the GNU hash table.
    fn hash_word(&self, index: usize) -> Option<usize> {
        let bytes = self.table(DT_GNU_HASH)?.get(4 * index..)?;
        Some(u32::from_ne_bytes(*bytes.first_chunk()?) as usize)
    }

    /// The names and addresses of the symbols that are defined here, in one bucket of that table.
    fn bucket(&self, bucket: usize) -> Option<impl Iterator<Item = (&CStr, Range<usize>)>> {
        let (symbols, names) = (self.table(DT_SYMTAB)?, self.table(DT_STRTAB)?);
        let (first_hashed, buckets) = (self.hash_word(1)?, 4 + 2 * self.hash_word(2)?);
        let links = buckets + self.hash_word(0)?;
        let next = move |&index: &usize| {
            (self.hash_word(links + index - first_hashed)? & 1 == 0).then_some(index + 1)
        };
        let first = self
            .hash_word(buckets + bucket)
            .filter(|&it| it >= first_hashed.max(1));
        Some(iter::successors(first, next).filter_map(move |index| {
            let bytes =
                (symbols.get(index * size_of::<Elf64_Sym>()..)?).get(..size_of::<Elf64_Sym>())?;
            // SAFETY: there are enough bytes, and any bytes make a symbol.
            let symbol = unsafe { bytes.as_ptr().cast::<Elf64_Sym>().read_unaligned() };
            let name = CStr::from_bytes_until_nul(names.get(symbol.st_name as usize..)?).ok()?;
            let start = self.bias.wrapping_add(symbol.st_value as usize);
            (symbol.st_shndx != 0).then(|| (name, start..start + symbol.st_size as usize))
        }))
    }

    /// The addresses of an exported function or variable. It needs a GNU hash table.
    pub fn symbol(&self, name: &CStr) -> Option<Range<usize>> {
        let hash = (name.to_bytes().iter())
            .fold(5381u32, |h, &b| h.wrapping_mul(33).wrapping_add(b.into()));
        let mut bucket = self.bucket((hash as usize).checked_rem(self.hash_word(0)?)?)?;
        bucket.find_map(|(found, addresses)| (found == name).then_some(addresses))
    }

    /// The names of all that it exports. It needs a GNU hash table too.
    pub fn exported_names(&self) -> impl Iterator<Item = &CStr> {
        let buckets = (0..self.hash_word(0).unwrap_or(0)).filter_map(|it| self.bucket(it));
        buckets.flatten().map(|(name, _)| name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libc_is_found_by_address_and_by_soname() {
        let getpid = libc::getpid as *const () as usize;
        // SAFETY: libc stays loaded.
        let libc = unsafe { Image::at(getpid) }.unwrap();
        assert_eq!(libc.soname(), Some(c"libc.so.6"));
        assert_eq!(libc.symbol(c"no_such_function"), None);
        assert!(libc.exported_names().any(|name| name == c"getpid"));
        let found = Image::find(|image| {
            (image.soname()? == c"libc.so.6").then(|| image.symbol(c"getpid"))?
        });
        assert_eq!(found.unwrap().start, getpid);
        let program_has_soname = Image::find(|program| Some(program.soname().is_some()));
        assert_eq!(program_has_soname, Some(false));
    }
}
