//! The pool on real cards: fences, paging, the ladder and give-back.
