//! GPU memory that comes back: typed buffers from a stream-ordered pool.
