//! Sizes, durations and the variables that the command and the library share.
