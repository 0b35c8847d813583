//! The operators that mean something else in Jinja2.
//!
//! There, `+` escapes a string that is added to a safe one, `~` prints values as Python does, and `%` formats a string.
//! minijinja has no hook for operators, so each becomes a filter in the template's source.

use minijinja::machinery::ast::{BinOpKind, Call, CallArg, Expr, Macro, Stmt};
use minijinja::machinery::parse;
use minijinja::value::ValueKind;
use minijinja::{Environment, State, Value};

use super::print::{escaped, text};
use super::{Result, invalid, spend, syntax};

const MAX_ITEMS: usize = 1 << 22;

pub(super) fn add_to(env: &mut Environment<'static>) {
    env.add_filter("__add", add);
    env.add_filter("__concat", |left: &Value, right: &Value| -> Result<String> {
        Ok([text(left)?, text(right)?].concat())
    });
    env.add_filter("__format", |state: &mut State, format: Value, values: Value| -> Result<Value> {
        let values = if values.is_tuple() { values.try_iter()?.collect() } else { vec![values] };
        state.apply_filter("format", &[vec![format], values].concat())
    });
}

fn add(state: &mut State, left: Value, right: Value) -> Result<Value> {
    match (left.kind(), right.kind()) {
        (ValueKind::String, ValueKind::String) if left.is_safe() || right.is_safe() => {
            Ok(Value::from_safe_string([escaped(&left)?, escaped(&right)?].concat()))
        }
        (ValueKind::String, ValueKind::String) => Ok([text(&left)?, text(&right)?].concat().into()),
        (ValueKind::Number | ValueKind::Bool, ValueKind::Number | ValueKind::Bool)
        | (ValueKind::Seq | ValueKind::Iterable, ValueKind::Seq | ValueKind::Iterable) => {
            let items = left.len().unwrap_or(0) + right.len().unwrap_or(0);
            if items > MAX_ITEMS {
                return Err(invalid(format!("it makes a list of over {MAX_ITEMS} items")));
            }
            spend(state, items, 1)?;
            state.apply_filter("sum", &[vec![right].into(), ().into(), left])
        }
        (left, right) => Err(invalid(format!("`+` cannot add {right} to {left}"))),
    }
}

/// `source` with `a + b` as `(a)|__add(b)`, and so for the other operators.
pub(super) fn rewrite(source: &str) -> Result<String> {
    let template = parse(source, "template", syntax()?)?;
    // Each is a place, how many bytes go there, and what comes.
    let mut edits = Vec::new();
    for expression in expressions(&template) {
        let (Expr::BinOp(operation), Some(filter)) = (expression, filter_for(expression)) else { continue };
        let after_left = &source[operation.left.span().end_offset as usize..];
        let sign =
            source.len() - after_left.trim_start_matches(|symbol: char| symbol == ')' || symbol.is_whitespace()).len();
        // A chain stays flat, since the parser limits the depth of brackets.
        if filter_for(&operation.left).is_none() {
            edits.extend([(operation.span().start_offset as usize, 0, "("), (sign, 0, ")")]);
        }
        edits.extend([(sign, 1, filter), (operation.span().end_offset as usize, 0, ")")]);
    }
    edits.sort_unstable();
    let (mut out, mut done) = (String::new(), 0);
    for (place, removed, inserted) in edits {
        out.extend([&source[done..place], inserted]);
        done = place + removed;
    }
    Ok(out + &source[done..])
}

fn filter_for(expression: &Expr) -> Option<&'static str> {
    let Expr::BinOp(operation) = expression else { return None };
    match (&operation.op, &operation.left) {
        (BinOpKind::Add, _) => Some("|__add("),
        (BinOpKind::Concat, _) => Some("|__concat("),
        (BinOpKind::Rem, Expr::Const(format)) if format.value.as_str().is_some() => Some("|__format("),
        _ => None,
    }
}

/// Every expression in a template, and every part of one.
fn expressions<'t, 's>(template: &'t Stmt<'s>) -> Vec<&'t Expr<'s>> {
    let (mut statements, mut found) = (vec![template], Vec::new());
    while let Some(statement) = statements.pop() {
        let mut add = |own: Vec<&'t Expr<'s>>, bodies: &[&'t Vec<Stmt<'s>>]| {
            found.extend(own);
            statements.extend(bodies.iter().copied().flatten());
        };
        let defaults = |declaration: &'t Macro<'s>| declaration.defaults.iter();
        match statement {
            Stmt::Template(it) => add(vec![], &[&it.children]),
            Stmt::EmitExpr(it) => add(vec![&it.expr], &[]),
            Stmt::ForLoop(it) => add(it.filter_expr.iter().chain([&it.iter]).collect(), &[&it.body, &it.else_body]),
            Stmt::IfCond(it) => add(vec![&it.expr], &[&it.true_body, &it.false_body]),
            Stmt::WithBlock(it) => add(it.assignments.iter().map(|(_, value)| value).collect(), &[&it.body]),
            Stmt::Set(it) => add(vec![&it.expr], &[]),
            Stmt::SetBlock(it) => add(it.filter.iter().collect(), &[&it.body]),
            Stmt::FilterBlock(it) => add(vec![&it.filter], &[&it.body]),
            Stmt::Block(it) => add(vec![], &[&it.body]),
            Stmt::Macro(it) => add(defaults(it).collect(), &[&it.body]),
            Stmt::CallBlock(it) => {
                add(of_call(&it.call).chain(defaults(&it.macro_decl)).collect(), &[&it.macro_decl.body])
            }
            _ => {}
        }
    }
    let mut next = 0;
    while let Some(&expression) = found.get(next) {
        next += 1;
        match expression {
            Expr::Slice(it) => found.extend([&it.start, &it.stop, &it.step].into_iter().flatten().chain([&it.expr])),
            Expr::UnaryOp(it) => found.push(&it.expr),
            Expr::BinOp(it) => found.extend([&it.left, &it.right]),
            Expr::Compare(it) => found.extend(it.ops.iter().map(|step| &step.expr).chain([&it.expr])),
            Expr::IfExpr(it) => found.extend(it.false_expr.iter().chain([&it.test_expr, &it.true_expr])),
            Expr::Filter(it) => found.extend(it.args.iter().map(of_argument).chain(&it.expr)),
            Expr::Test(it) => found.extend(it.args.iter().map(of_argument).chain([&it.expr])),
            Expr::GetAttr(it) => found.push(&it.expr),
            Expr::GetItem(it) => found.extend([&it.expr, &it.subscript_expr]),
            Expr::Call(it) => found.extend(of_call(it)),
            Expr::List(it) => found.extend(&it.items),
            Expr::Tuple(it) => found.extend(&it.items),
            Expr::Map(it) => found.extend(it.keys.iter().chain(&it.values)),
            Expr::Var(_) | Expr::Const(_) => {}
        }
    }
    found
}

fn of_call<'t, 's>(call: &'t Call<'s>) -> impl Iterator<Item = &'t Expr<'s>> {
    call.args.iter().map(of_argument).chain([&call.expr])
}

fn of_argument<'t, 's>(argument: &'t CallArg<'s>) -> &'t Expr<'s> {
    let (CallArg::Pos(value) | CallArg::Kwarg(_, value) | CallArg::PosSplat(value) | CallArg::KwargSplat(value)) =
        argument;
    value
}
