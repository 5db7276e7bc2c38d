//! Placement and paging decisions, with no driver and no clock.
