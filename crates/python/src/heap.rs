//! Goes through the garbage collector's lists a little at a time.
//!
//! `gc.get_objects` and `gc.get_referrers` hold the GIL for a whole pass, which stalls every other
//! thread in a large heap. Python has no call that resumes, so this follows the lists' links. It
//! only reads them, and it checks their layout first.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;

use crate::library::Error;

/// One call looks at about this many objects and references, which takes under a millisecond.
const STEPS_IN_A_CALL: usize = 8192;
/// The far end of a longer container is not looked at, since a traversal cannot be resumed.
const MOST_REFERENCES: usize = 1 << 19;
const GENERATIONS: usize = 3;

/// `PyGC_Head`, which precedes each tracked object. The two low bits of a link are flags.
#[repr(C)]
struct Links {
    next: *mut Links,
    previous: *mut Links,
}

/// `struct gc_generation`: the head of a circular list.
#[repr(C)]
struct Generation {
    head: Links,
    threshold: c_int,
    count: c_int,
}

/// # Safety
/// The GIL must be held, and `links` must be in one of the collector's lists.
unsafe fn after(links: *mut Links) -> *mut Links {
    // SAFETY: the caller's promise.
    unsafe { (*links).next }.map_addr(|address| address & !3)
}

fn links_of(object: &Py<PyAny>) -> *mut Links {
    object.as_ptr().cast::<Links>().wrapping_sub(1)
}

fn is_tracked(_: Python<'_>, object: &Py<PyAny>) -> bool {
    // SAFETY: we have the GIL and a reference.
    unsafe { ffi::PyObject_GC_IsTracked(object.as_ptr()) != 0 }
}

/// The heads of the interpreter's lists.
struct Lists {
    /// The generations from the youngest, and then what `gc.freeze` has set aside.
    heads: [*mut Links; GENERATIONS + 1],
    /// A collection reorders the lists. It also stops tracking this tuple, which gives it away.
    canary: Py<PyAny>,
}

impl Lists {
    fn find(py: Python<'_>) -> PyResult<Self> {
        let thresholds: [c_int; GENERATIONS] =
            py.import("gc")?.call_method0("get_threshold")?.extract()?;
        // SAFETY: we have the GIL, and the new tuple has room for its item.
        let canary = unsafe {
            let tuple = Bound::from_owned_ptr_or_err(py, ffi::PyTuple_New(1))?;
            ffi::PyTuple_SetItem(tuple.as_ptr(), 0, py.None().into_ptr());
            tuple.unbind()
        };
        let unknown = || Error::new_err("this Python's garbage collector has an unknown layout");
        if !is_tracked(py, &canary) {
            return Err(unknown());
        }
        // SAFETY: the newest object is the last of the youngest generation, so the head follows it.
        // That lies early in the interpreter's state, which is far larger than what is read here.
        unsafe {
            let first = after(links_of(&canary)).cast::<Generation>();
            if (0..GENERATIONS).any(|it| (*first.add(it)).threshold != thresholds[it]) {
                return Err(unknown());
            }
            // Up to Python 3.13, a pointer to the first generation precedes the frozen one.
            let next_word = first.add(GENERATIONS).cast::<*mut Generation>();
            let frozen = next_word.add(usize::from(*next_word == first));
            let heads = [
                first.cast(),
                first.add(1).cast(),
                first.add(2).cast(),
                frozen.cast(),
            ];
            Ok(Self { heads, canary })
        }
    }
}

/// Whether a second reference could break a thread that is still filling it.
///
/// # Safety
/// The GIL must be held, and the object must be alive.
unsafe fn may_be_unfinished(object: *mut PyObject) -> bool {
    // SAFETY: the caller's promise, and the index is in range.
    unsafe {
        if ffi::PyList_CheckExact(object) != 0 {
            // Native code makes a list of null pointers, and then sets them.
            let length = ffi::PyList_Size(object);
            let is_null = |index| ffi::PyList_GetItem(object, index).is_null();
            return length > 0 && (is_null(0) || is_null(length - 1));
        }
        // Python refuses to fill or resize these once they have a second reference.
        ffi::PyTuple_CheckExact(object) != 0 || ffi::PyFrozenSet_CheckExact(object) != 0
    }
}

/// Whether the object refers to one of the sorted `targets`, and how many references were read.
///
/// # Safety
/// The GIL must be held, and the object must be tracked.
unsafe fn refers_to(object: *mut PyObject, targets: &[usize]) -> (bool, usize) {
    struct Visits<'a>(&'a [usize], bool, usize);
    unsafe extern "C" fn visit(child: *mut PyObject, visits: *mut c_void) -> c_int {
        // SAFETY: this is the pointer that is passed below.
        let Visits(targets, found, count) = unsafe { &mut *visits.cast::<Visits<'_>>() };
        *found |= targets.binary_search(&child.addr()).is_ok();
        *count += 1;
        c_int::from(*found || *count >= MOST_REFERENCES)
    }
    let mut visits = Visits(targets, false, 0);
    // SAFETY: that slot has this type, and a traversal runs no Python code.
    unsafe {
        let slot = ffi::PyType_GetSlot(ffi::Py_TYPE(object), ffi::Py_tp_traverse);
        if let Some(traverse) = std::mem::transmute::<*mut c_void, Option<ffi::traverseproc>>(slot)
        {
            traverse(object, visit, (&raw mut visits).cast());
        }
    }
    (visits.1, visits.2)
}

/// Each holds sorted ids.
enum Wanted {
    InstancesOf(Vec<usize>),
    ReferrersOf(Vec<usize>),
    All,
}

#[pyclass(unsendable, module = "ebbtide._native")]
pub struct HeapScan {
    wanted: Wanted,
    lists: Lists,
    /// The index of the list that is being read.
    list: usize,
    /// The object to go on after. While it is held, only a collection or a freeze can move it.
    cursor: Option<Py<PyAny>>,
    #[pyo3(get)]
    passed: Vec<usize>,
}

#[pymethods]
impl HeapScan {
    #[new]
    #[pyo3(signature = (*, kinds = None, targets = None))]
    fn new(
        py: Python<'_>,
        kinds: Option<Vec<usize>>,
        targets: Option<Vec<usize>>,
    ) -> PyResult<Self> {
        let sorted = |mut ids: Vec<usize>| {
            ids.sort_unstable();
            ids
        };
        let wanted = match (kinds, targets) {
            (Some(kinds), _) => Wanted::InstancesOf(sorted(kinds)),
            (_, Some(targets)) => Wanted::ReferrersOf(sorted(targets)),
            _ => Wanted::All,
        };
        Ok(Self {
            wanted,
            lists: Lists::find(py)?,
            list: 0,
            cursor: None,
            passed: Vec::new(),
        })
    }

    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&mut self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        // It is dropped last, since that can run a finalizer and so let other threads in.
        let cursor = self.cursor.take();
        let mut position = cursor.as_ref().map_or(null_mut(), links_of);
        if !is_tracked(py, &self.lists.canary) || cursor.iter().any(|it| !is_tracked(py, it)) {
            (self.lists, self.list, position) = (Lists::find(py)?, 0, null_mut());
        }
        // No collection frees what is frozen, so it is no part of a cycle that is garbage.
        let lists = GENERATIONS + usize::from(matches!(self.wanted, Wanted::InstancesOf(_)));
        let mut steps = 0;
        while self.list < lists {
            if position.is_null() {
                position = self.lists.heads[self.list];
            }
            // SAFETY: no collection has begun since the cursor was found in one of these lists, so
            // it is still in one, and each link leads to a head or to an object. We keep the GIL.
            unsafe {
                position = after(position);
                if self.lists.heads.contains(&position) {
                    (self.list, position) = (self.list + 1, null_mut());
                    continue;
                }
                let object = position.add(1).cast::<PyObject>();
                if ffi::Py_REFCNT(object) == 0 {
                    continue;
                }
                let (is_wanted, references) = match &self.wanted {
                    Wanted::InstancesOf(kinds) => {
                        let kind = ffi::Py_TYPE(object).addr();
                        (kinds.binary_search(&kind).is_ok(), 0)
                    }
                    Wanted::ReferrersOf(targets) => refers_to(object, targets),
                    Wanted::All => (true, 0),
                };
                steps += 1 + references;
                if !is_wanted && steps < STEPS_IN_A_CALL {
                    continue;
                }
                if !may_be_unfinished(object) {
                    let held = Bound::from_borrowed_ptr(py, object);
                    self.cursor = Some(held.clone().unbind());
                    return Ok(Some(if is_wanted { held.unbind() } else { py.None() }));
                }
                if is_wanted && matches!(self.wanted, Wanted::ReferrersOf(_)) {
                    self.passed.push(object.addr());
                }
            }
        }
        Ok(None)
    }
}
