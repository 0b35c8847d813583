//! Jinja2's objects that minijinja has in another form.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use minijinja::value::{Enumerator, Object, ObjectRepr, Rest, ValueOrKwargs};
use minijinja::{Environment, ErrorKind, State, Value, filters as builtin};

use super::{Result, invalid};

pub(super) fn add_to(env: &mut Environment<'static>) {
    for (name, filter) in [
        ("map", Value::from_function(builtin::map)),
        ("reject", Value::from_function(builtin::reject)),
        ("rejectattr", Value::from_function(builtin::rejectattr)),
        ("select", Value::from_function(builtin::select)),
        ("selectattr", Value::from_function(builtin::selectattr)),
    ] {
        env.add_filter(name, move |state: &mut State, value: Value, args: Rest<ValueOrKwargs>| -> Result<Value> {
            let items = filter.call(state, &[vec![value], args.into_values()].concat())?;
            Ok(Value::from_object(Generator(items.try_iter()?.collect())))
        });
    }
    env.add_function("cycler", |items: Rest<Value>| match items.is_empty() {
        true => Err(invalid("cycler needs at least one item")),
        false => Ok(Value::from_object(Cycler { items: items.to_vec(), position: AtomicUsize::new(0) })),
    });
}

/// What a lazy filter gives. It is true even if it has no items.
#[derive(Debug)]
struct Generator(Vec<Value>);

impl Object for Generator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.0.len())
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}

#[derive(Debug)]
struct Cycler {
    items: Vec<Value>,
    position: AtomicUsize,
}

impl Object for Cycler {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let current = self.position.load(Ordering::Relaxed) % self.items.len();
        (key.as_str()? == "current").then(|| self.items[current].clone())
    }

    fn call_method(self: &Arc<Self>, _: &mut State<'_, '_>, method: &str, args: &[Value]) -> Result<Value> {
        match (method, args) {
            ("next", []) => Ok(self.items[self.position.fetch_add(1, Ordering::Relaxed) % self.items.len()].clone()),
            ("reset", []) => {
                self.position.store(0, Ordering::Relaxed);
                Ok(().into())
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}
