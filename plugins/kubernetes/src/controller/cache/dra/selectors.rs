//! Evaluates the CEL selectors of classes and claims, on the `cel` crate.
//!
//! Kubernetes adds quantities and semantic versions to CEL, and so does this file. Any other
//! function of Kubernetes' is an error here, and its claim is then left to kube-scheduler.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};
use std::thread;

use cel::extractors::{Arguments, This};
use cel::objects::Opaque;
use cel::{Context, Env, ExecutionError, IdedExpr, RuntimeOptions, Value, extensions};
use serde_json::Value as Json;
use tightknit_topology::shared::shortened;

use crate::controller::cache::quantity::parse_thousandths;
use crate::resource_api::GPU_DRIVER;

/// How deeply an expression may nest. Each level takes stack.
const MAX_DEPTH: u16 = 16;
/// The parser's frames are large, and an unoptimised build's overflow a usual stack.
const PARSER_STACK_BYTES: usize = 64 << 20;
/// How many steps of `all`, `exists` and the like one device may cost.
const MAX_ITERATIONS: u64 = 1000;
const MAX_ERROR_CHARS: usize = 200;

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    for extension in [extensions::bindings, extensions::strings, extensions::sets] {
        // An extension that is missing shows as an unknown function in the selectors that use it.
        let _ = env.add_extension(extension);
    }
    env.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    Arc::new(env)
});

/// Expressions that must all hold for a device. Without any, every device matches.
#[derive(Debug, Default)]
pub struct Selectors {
    sources: Vec<String>,
    expressions: Vec<IdedExpr>,
}

impl PartialEq for Selectors {
    fn eq(&self, other: &Self) -> bool {
        self.sources == other.sources
    }
}

impl Eq for Selectors {}

impl Hash for Selectors {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.sources.hash(hasher);
    }
}

impl Selectors {
    pub fn compile(sources: Vec<String>) -> Result<Self, String> {
        let parser = thread::Builder::new().stack_size(PARSER_STACK_BYTES);
        let parsing = parser.spawn(|| Self::parse(sources)).map_err(|error| error.to_string())?;
        parsing.join().unwrap_or_else(|_| Err("the parser has failed".into()))
    }

    fn parse(sources: Vec<String>) -> Result<Self, String> {
        let mut expressions = Vec::new();
        for source in &sources {
            let parsed = ENV.parser().max_recursion_depth(MAX_DEPTH).parse(source);
            expressions.push(parsed.map_err(|error| shortened(error, MAX_ERROR_CHARS))?);
        }
        Ok(Self { sources, expressions })
    }

    /// As in kube-scheduler, the first expression that is false ends the evaluation.
    pub fn matches(&self, device: &DeviceFacts) -> Result<bool, String> {
        let mut context = context();
        context.add_variable_from_value("device", device.0.clone());
        for expression in &self.expressions {
            match context.resolve(expression) {
                Ok(Value::Bool(true)) => {}
                Ok(Value::Bool(false)) => return Ok(false),
                Ok(_) => return Err("its result is neither true nor false".into()),
                Err(error) => return Err(shortened(error, MAX_ERROR_CHARS)),
            }
        }
        Ok(true)
    }
}

/// The value of the variable `device`.
#[derive(Debug, Clone, PartialEq)]
pub struct DeviceFacts(Value);

impl DeviceFacts {
    /// `device` is an entry of a ResourceSlice.
    pub fn of(device: &Json) -> Self {
        let capacity = |entry: &Json| Quantity::parse(entry["value"].as_str()?).map(opaque);
        let fields = HashMap::from([
            ("driver", Value::from(GPU_DRIVER)),
            ("attributes", by_domain(&device["attributes"], attribute)),
            ("capacity", by_domain(&device["capacity"], capacity)),
            ("allowMultipleAllocations", Value::Bool(device["allowMultipleAllocations"] == true)),
        ]);
        Self(fields.into())
    }
}

/// Turns `{"domain/name": …}` into `{"domain": {"name": …}}`. A bare name is the driver's.
fn by_domain(entries: &Json, convert: impl Fn(&Json) -> Option<Value>) -> Value {
    let mut domains: HashMap<&str, HashMap<&str, Value>> = HashMap::new();
    for (qualified, entry) in entries.as_object().into_iter().flatten() {
        let (domain, name) = qualified.split_once('/').unwrap_or((GPU_DRIVER, qualified));
        if let Some(value) = convert(entry) {
            domains.entry(domain).or_default().insert(name, value);
        }
    }
    domains.into()
}

fn attribute(entry: &Json) -> Option<Value> {
    let (kind, value) = entry.as_object()?.iter().next()?;
    match kind.as_str() {
        "string" => value.as_str().map(Value::from),
        "int" => value.as_i64().map(Value::Int),
        "bool" => value.as_bool().map(Value::Bool),
        "version" => Version::parse(value.as_str()?).map(opaque),
        _ => None,
    }
}

/// In thousandths.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Quantity(u64);

impl Quantity {
    /// A quantity that is negative, or too large to compare exactly, is refused.
    fn parse(text: &str) -> Option<Self> {
        parse_thousandths(text).filter(|&amount| amount < u64::MAX).map(Self)
    }
}

impl Opaque for Quantity {
    fn runtime_type_name(&self) -> &str {
        "kubernetes.Quantity"
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Version(semver::Version);

impl Version {
    fn parse(text: &str) -> Option<Self> {
        let mut version = semver::Version::parse(text).ok()?;
        // Build metadata has no part in the order of versions.
        version.build = semver::BuildMetadata::EMPTY;
        Some(Self(version))
    }
}

impl Opaque for Version {
    fn runtime_type_name(&self) -> &str {
        "kubernetes.Semver"
    }
}

fn opaque(value: impl Opaque) -> Value {
    Value::Opaque(Arc::new(value))
}

type Outcome = Result<Value, ExecutionError>;
type Operand = Arc<dyn Opaque>;
type Comparison = fn(Ordering) -> Value;

fn context() -> Context<'static, 'static> {
    let mut context = Context::with_env(Arc::clone(&ENV));
    // These fail only for a name that CEL has itself, which the tests would show.
    let _ = context.add_function("quantity", |text: Arc<String>| -> Outcome {
        Quantity::parse(&text).map(opaque).ok_or_else(|| bad_argument("quantity"))
    });
    let _ = context.add_function("semver", |Arguments(arguments): Arguments| -> Outcome {
        let [Value::String(text)] = &arguments[..] else { return Err(bad_argument("semver")) };
        Version::parse(text).map(opaque).ok_or_else(|| bad_argument("semver"))
    });
    let comparisons: [(&str, Comparison); 3] = [
        ("compareTo", |order| Value::Int(order as i64)),
        ("isGreaterThan", |order| Value::Bool(order.is_gt())),
        ("isLessThan", |order| Value::Bool(order.is_lt())),
    ];
    for (name, result) in comparisons {
        let _ = context.add_function(name, move |This(a): This<Operand>, b: Operand| -> Outcome {
            let order = compare::<Quantity>(&a, &b).or_else(|| compare::<Version>(&a, &b));
            order.map(result).ok_or_else(|| bad_argument(name))
        });
    }
    for (position, name) in ["major", "minor", "patch"].into_iter().enumerate() {
        let _ = context.add_function(name, move |This(it): This<Operand>| -> Outcome {
            let Version(version) = it.downcast_ref().ok_or_else(|| bad_argument(name))?;
            let number = [version.major, version.minor, version.patch][position];
            number.try_into().map(Value::Int).map_err(|_| bad_argument(name))
        });
    }
    context
}

fn compare<T: Ord + 'static>(a: &Operand, b: &Operand) -> Option<Ordering> {
    Some(a.downcast_ref::<T>()?.cmp(b.downcast_ref::<T>()?))
}

fn bad_argument(function: &str) -> ExecutionError {
    ExecutionError::function_error(function, "Tightknit does not support its argument")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::controller::cache::dra::tests::device;

    /// In `expression`, `GPU` stands for the driver's attributes and `MEMORY` for its capacity.
    fn evaluate(expression: &str) -> Result<bool, String> {
        let expression = expression
            .replace("GPU", "device.attributes['gpu.nvidia.com']")
            .replace("MEMORY", "device.capacity['gpu.nvidia.com'].memory");
        Selectors::compile(vec![expression])?.matches(&DeviceFacts::of(&device(0)))
    }

    #[test]
    fn selectors_of_the_usual_forms_hold_and_their_negations_do_not() {
        for expression in [
            "device.driver == 'gpu.nvidia.com' && GPU.type == 'gpu'",
            "GPU.productName.lowerAscii().matches('^.*h100.*$')",
            "MEMORY.compareTo(quantity('40Gi')) > 0",
            "MEMORY.isLessThan(quantity('0.1Ti')) && MEMORY == quantity('81920Mi')",
            "GPU.cudaComputeCapability.isGreaterThan(semver('9.0.0-rc.1'))",
            "GPU.cudaComputeCapability.isLessThan(semver('10.0.0'))",
            "GPU.cudaComputeCapability.major() == 9",
            "device.attributes['resource.kubernetes.io'].numaNode in [0, 2]",
            "cel.bind(gpu, GPU, has(gpu.uuid) && !has(gpu.profile))",
            "GPU.?profile.orValue('none') == 'none'",
        ] {
            assert_eq!(evaluate(expression), Ok(true), "{expression}");
            assert_eq!(evaluate(&format!("!({expression})")), Ok(false), "{expression}");
        }
    }

    #[test]
    fn what_cannot_be_evaluated_is_an_error_and_not_a_guess() {
        let digits = "[0,1,2,3,4,5,6,7,8,9]";
        for expression in [
            "GPU.profile == '1g.10gb'".into(),
            "MEMORY.sign() == 1".into(),
            "MEMORY.isLessThan(semver('1.0.0'))".into(),
            "MEMORY.isLessThan(quantity('-1'))".into(),
            "GPU.type".into(),
            format!("{}true{}", "(".repeat(5000), ")".repeat(5000)),
            format!("1{} > 0", "+1".repeat(5000)),
            format!("{}true{}", format!("{digits}.all(x, ").repeat(4), ")".repeat(4)),
        ] {
            assert!(evaluate(&expression).is_err(), "{expression}");
        }
    }

    #[test]
    fn no_depth_overflows_the_stack() {
        let mut outcomes = Vec::new();
        for depth in [2, 7, 12, 13, 14, 15, 16, 17] {
            let chain = format!(")){}", ".trim()".repeat(depth / 2));
            let calls = format!("{}'a'{}", "string((".repeat(depth / 2), chain.repeat(depth / 2));
            assert_ne!(evaluate(&format!("{calls} == 'a'")), Ok(false));
            let binds = format!("{}true{}", "cel.bind(x, 1, ".repeat(depth), ")".repeat(depth));
            outcomes.push(evaluate(&binds).is_ok());
        }
        assert!(outcomes[0] && !outcomes[7], "{outcomes:?}");
    }

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn memory_compares_as_its_number(mib in 81_900..81_940i64) {
            let order = (81_920 - mib).signum();
            let expression = format!("MEMORY.compareTo(quantity('{mib}Mi')) == {order}");
            prop_assert_eq!(evaluate(&expression), Ok(true));
        }
    }
}
