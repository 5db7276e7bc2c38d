//! What Rust tests need to drive a simulated or real card.
