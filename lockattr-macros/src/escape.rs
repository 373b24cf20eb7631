//! Refuses a signature whose work would end after the release.
//!
//! A macro sees only how types are spelled. A database's transaction is told from a payment of the
//! same name by its lifetime, since it borrows a connection.

use quote::ToTokens;
use syn::{
    Error, GenericArgument, Generics, Ident, Path, PathArguments, Result, ReturnType, Type,
    TypeParamBound, WherePredicate,
};

use crate::function::{Function, type_of};
use crate::hygiene::mentions;
use crate::options::Options;

/// With a lifetime, a type whose name ends in one of these is a transaction.
const TRANSACTION_ENDINGS: [&str; 3] = ["Transaction", "Txn", "Tx"];
/// These are transactions with no lifetime written: sea-orm's has none, and a plain `fn` may omit it.
const TRANSACTIONS: [&str; 4] =
    ["DatabaseTransaction", "MySqlTransaction", "PgTransaction", "SqliteTransaction"];
const DRIVERS: [&str; 7] =
    ["deadpool_postgres", "mysql", "mysql_async", "postgres", "rusqlite", "sqlx", "tokio_postgres"];
/// A function cannot commit what it reaches through one of these, since a commit consumes it.
const BORROWS: [&str; 6] = ["Arc", "MutexGuard", "OwnedMutexGuard", "Rc", "Ref", "RefMut"];

const LAZY_TRAITS: [&str; 7] =
    ["FusedFuture", "FusedStream", "Future", "IntoFuture", "Stream", "TryFuture", "TryStream"];
/// Listed in full, because a `TcpStream` or a `TokenStream` is no pending work.
const LAZY_TYPES: [&str; 7] = [
    "BoxFuture",
    "BoxStream",
    "FuturesOrdered",
    "FuturesUnordered",
    "LocalBoxFuture",
    "LocalBoxStream",
    "RowStream",
];

const BORROWED_TRANSACTION: &str = "the caller would commit this transaction after the lock is \
    released, so the next holder could read old data: begin and commit it inside this function, or \
    move `#[distributed_lock]` to the function that does";
const RETURNED_TRANSACTION: &str = "this transaction would be committed after the lock is released, \
    so the next holder could read old data: commit it inside this function, or add `guard = lock` \
    and return `lock.retain()` beside it, as a `Retained`";
const RETURNED_WORK: &str = "this future or stream would run after the lock is released: await or \
    collect it inside this function, or add `guard = lock` and move `lock.retain()` into it";

pub(crate) fn check(options: &Options, function: &Function) -> Result<()> {
    for parameter in &function.signature.inputs {
        let written = type_of(parameter);
        let mentioned = mentioned_in(&written);
        if let Some(found) = mentioned.iter().find(|m| m.is_borrowed && m.is_transaction()) {
            return Err(Error::new_spanned(found.path, BORROWED_TRANSACTION));
        }
    }

    let ReturnType::Type(_, output) = &function.signature.output else { return Ok(()) };
    if mentions(output.to_token_stream(), "Retained") {
        return Ok(());
    }
    let mut mentioned = mentioned_in(output);
    let generics = &function.signature.generics;
    // The outermost future of a boxed function is the call itself, and the lock is inside it.
    if function.boxed.is_some()
        && let Some(call) = mentioned.iter().position(|found| found.is_lazy(generics))
    {
        mentioned.remove(call);
    }
    for found in mentioned {
        if found.is_transaction() {
            return Err(Error::new_spanned(found.path, RETURNED_TRANSACTION));
        }
        // With a guard, the body can move `lock.retain()` into it, which no signature shows.
        if options.guard.is_none() && found.is_lazy(generics) {
            return Err(Error::new_spanned(found.path, RETURNED_WORK));
        }
    }
    Ok(())
}

/// A type or a trait that is named somewhere inside a type.
struct Mention<'a> {
    path: &'a Path,
    is_trait: bool,
    is_borrowed: bool,
}

impl Mention<'_> {
    fn is_transaction(&self) -> bool {
        let name = name(self.path);
        if TRANSACTIONS.contains(&name.as_str()) {
            return true;
        }
        let has_lifetime = arguments(self.path).any(|a| matches!(a, GenericArgument::Lifetime(_)));
        let is_from_driver = DRIVERS.iter().any(|driver| self.starts_with(driver));
        let has_ending = TRANSACTION_ENDINGS.iter().any(|ending| name.ends_with(ending));
        has_ending && (has_lifetime || is_from_driver)
    }

    /// Whether it is a future or a stream, which does nothing until it is polled.
    fn is_lazy(&self, generics: &Generics) -> bool {
        let name = name(self.path);
        if self.is_trait {
            return LAZY_TRAITS.contains(&name.as_str());
        }
        // As in tower's `Self::Future` and tonic's `Self::ListStream`.
        if self.starts_with("Self") {
            return name.ends_with("Future") || name.ends_with("Stream");
        }
        let is_lazy_parameter =
            self.path.get_ident().is_some_and(|it| has_lazy_bound(generics, it));
        is_lazy_parameter || LAZY_TYPES.contains(&name.as_str())
    }

    fn starts_with(&self, word: &str) -> bool {
        self.path.segments.first().is_some_and(|first| first.ident == word)
    }
}

fn has_lazy_bound(generics: &Generics, parameter: &Ident) -> bool {
    let mut bounds = Vec::new();
    for declared in generics.type_params().filter(|declared| declared.ident == *parameter) {
        bounds.extend(&declared.bounds);
    }
    for predicate in generics.where_clause.iter().flat_map(|clause| &clause.predicates) {
        if let WherePredicate::Type(predicate) = predicate
            && let Type::Path(bounded) = &predicate.bounded_ty
            && bounded.path.is_ident(parameter)
        {
            bounds.extend(&predicate.bounds);
        }
    }
    traits(bounds).any(|path| LAZY_TRAITS.contains(&name(path).as_str()))
}

/// Outermost first. It skips the signatures of callbacks, whose values the function never holds.
fn mentioned_in(written: &Type) -> Vec<Mention<'_>> {
    let mut found = Vec::new();
    collect(written, false, &mut found);
    found
}

fn collect<'a>(written: &'a Type, is_borrowed: bool, found: &mut Vec<Mention<'a>>) {
    match written {
        Type::Reference(inner) => collect(&inner.elem, true, found),
        Type::Array(inner) => collect(&inner.elem, is_borrowed, found),
        Type::Group(inner) => collect(&inner.elem, is_borrowed, found),
        Type::Paren(inner) => collect(&inner.elem, is_borrowed, found),
        Type::Slice(inner) => collect(&inner.elem, is_borrowed, found),
        Type::Tuple(tuple) => tuple.elems.iter().for_each(|it| collect(it, is_borrowed, found)),
        Type::ImplTrait(opaque) => collect_traits(&opaque.bounds, is_borrowed, found),
        Type::TraitObject(object) => collect_traits(&object.bounds, is_borrowed, found),
        Type::Path(named) => {
            let path = &named.path;
            found.push(Mention { path, is_trait: false, is_borrowed });
            let lends = BORROWS.contains(&name(path).as_str());
            collect_arguments(path, is_borrowed || lends, found);
        }
        _ => {}
    }
}

fn collect_traits<'a>(
    bounds: impl IntoIterator<Item = &'a TypeParamBound>,
    is_borrowed: bool,
    found: &mut Vec<Mention<'a>>,
) {
    for path in traits(bounds) {
        found.push(Mention { path, is_trait: true, is_borrowed });
        // `&dyn Store<Tx = PgTransaction<'static>>` makes transactions, and does not lend one.
        let lends = ["AsMut", "AsRef", "Deref", "DerefMut"].contains(&name(path).as_str());
        collect_arguments(path, lends, found);
    }
}

fn collect_arguments<'a>(path: &'a Path, is_borrowed: bool, found: &mut Vec<Mention<'a>>) {
    for argument in arguments(path) {
        match argument {
            GenericArgument::Type(inner) => collect(inner, is_borrowed, found),
            GenericArgument::AssocType(inner) => collect(&inner.ty, is_borrowed, found),
            _ => {}
        }
    }
}

fn traits<'a>(
    bounds: impl IntoIterator<Item = &'a TypeParamBound>,
) -> impl Iterator<Item = &'a Path> {
    bounds.into_iter().filter_map(|bound| match bound {
        TypeParamBound::Trait(bound) => Some(&bound.path),
        _ => None,
    })
}

fn name(path: &Path) -> String {
    path.segments.last().map(|last| last.ident.to_string()).unwrap_or_default()
}

fn arguments(path: &Path) -> impl Iterator<Item = &GenericArgument> {
    let list = match path.segments.last().map(|last| &last.arguments) {
        Some(PathArguments::AngleBracketed(list)) => Some(&list.args),
        _ => None,
    };
    list.into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(signature: &str) -> Option<String> {
        let function = syn::parse_str(&format!("async fn f{signature} {{}}")).unwrap();
        check(&Options::default(), &function).err().map(|error| error.to_string())
    }

    #[test]
    fn finds_a_borrowed_transaction() {
        for written in [
            "&mut Option<Transaction<'_>>",
            "&mut [(u8, DbTxn<'a>)]",
            "&mut Self::Transaction<'_>",
            "&mut sqlx::Transaction<Postgres>",
            "&SqliteTransaction",
            "Extension<Arc<Mutex<PgTransaction<'static>>>>",
            "impl DerefMut<Target = Transaction<'a>>",
            "impl Iterator<Item = &'a mut Transaction<'a>>",
        ] {
            let refusal = refusal(&format!("(tx: {written})"));
            assert_eq!(refusal.as_deref(), Some(BORROWED_TRANSACTION), "{written}");
        }
    }

    #[test]
    fn finds_a_future_or_a_stream_in_a_result() {
        for signature in [
            "() -> impl futures::TryStream<Ok = u8>",
            "() -> Result<(u8, [LocalBoxFuture<'_, u8>; 2])>",
            "() -> Result<impl Iterator<Item = impl Future>>",
            "() -> Result<Response<Self::ListStream>, Status>",
            "<S: Send + Stream>(rows: S) -> Result<S>",
        ] {
            assert_eq!(refusal(signature).as_deref(), Some(RETURNED_WORK), "{signature}");
        }
    }

    #[test]
    fn passes_what_only_sounds_alike() {
        for signature in [
            "(payment: &'a bank::Transaction<Euro>) -> Result<&'a Transaction>",
            "(tx: &Tx, context: &Ctx<'_>, id: &TransactionId<'_>)",
            "(tx: Option<Box<DatabaseTransaction>>)",
            "(store: &dyn Store<Tx = PgTransaction<'static>>)",
            "(work: fn(&mut Transaction<'_>), rows: impl Stream)",
            "() -> Result<(Future, Stream, TokenStream)>",
            "<F: Future>(work: F) -> Result<<F as Future>::Output>",
        ] {
            assert_eq!(refusal(signature), None, "{signature}");
        }
    }
}
