//! Lookup in caches and on a hub that the tests set up.
