//! Records a test's panic message, so that it can be repeated below the long logs that explain it.

use std::cell::RefCell;
use std::panic;
use std::sync::Once;

thread_local! {
    static LAST: RefCell<String> = RefCell::default();
}

pub fn record_panics() {
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |failure| {
            LAST.set(failure.to_string());
            print(failure);
        }));
    });
}

/// The message of this thread's latest panic.
pub fn last_panic() -> String {
    LAST.with_borrow(String::clone)
}
