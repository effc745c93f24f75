// Hands PyTorch's operators to the collector, which compiles this against the headers of the program's own PyTorch.
#include "torch_hook.h"
#include <ATen/core/TensorBase.h>
#include <ATen/record_function.h>
#include <algorithm>
#include <cmath>
#include <cstdio>

namespace {

constexpr size_t MAX_TEXT_BYTES = 1 << 20; // an optimiser's lists can hold thousands of tensors

OperatorSink sink;
at::CallbackHandle handle;

struct Running : at::ObserverContext {
    Operator record{};
    std::string inputs;
};

template <typename Items, typename Describe> void describe_list(const Items &items, std::string &text, Describe describe) {
    text += '[';
    for (const auto &item : items) {
        if (text.size() > MAX_TEXT_BYTES) return;
        describe(item);
        text += ',';
    }
    if (text.back() == ',') text.pop_back();
    text += ']';
}

void describe_sizes(c10::IntArrayRef sizes, std::string &text) {
    describe_list(sizes, text, [&](int64_t size) { text += std::to_string(size); });
}

// Asking a subclass or a nested tensor for its sizes can run Python, or throw.
bool is_plain(const at::TensorBase &tensor) {
    if (!tensor.defined() || tensor.is_nested()) return false;
    const c10::TensorImpl *impl = tensor.unsafeGetTensorImpl();
    return !impl->has_symbolic_sizes_strides() && !impl->is_python_dispatch();
}

void describe_tensor(const at::TensorBase &tensor, std::string &text) {
    text += "[\"";
    text += c10::toString(tensor.scalar_type());
    text += "\",";
    describe_sizes(tensor.sizes(), text);
    if (tensor.layout() == c10::kStrided) text += ',', describe_sizes(tensor.strides(), text);
    text += ']';
}

void describe_real(double value, std::string &text) {
    char digits[32];
    int length = std::snprintf(digits, sizeof digits, "%.6e", value);
    std::replace(digits, digits + length, ',', '.'); // the program may have set a locale
    text += digits;
}

// As JSON. A tensor is [type, shape, strides], and what is neither that, a number nor a list is null.
void describe(const c10::IValue &value, std::string &text) {
    if (value.isTensor() && is_plain(value.toTensor()))
        describe_tensor(value.toTensor(), text);
    else if (value.isInt())
        text += std::to_string(value.toInt());
    else if (value.isBool())
        text += value.toBool() ? "true" : "false";
    else if (value.isDouble() && std::isfinite(value.toDouble()))
        describe_real(value.toDouble(), text);
    else if (value.isList())
        describe_list(value.toListRef(), text, [&](const c10::IValue &item) { describe(item, text); });
    else
        text += "null";
}

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction &function) {
    if (function.isAsync()) return nullptr; // it ends on another thread
    auto running = std::make_unique<Running>();
    describe_list(function.inputs(), running->inputs, [&](const c10::IValue &input) { describe(input, running->inputs); });
    if (running->inputs.size() > MAX_TEXT_BYTES) running->inputs = "null";
    running->record.sequence = function.seqNr();
    running->record.thread = at::RecordFunction::currentThreadId();
    running->record.for_thread = function.forwardThreadId();
    if (!sink.begin(&running->record)) return nullptr;
    return running;
}

void on_end(const at::RecordFunction &function, at::ObserverContext *context) {
    if (auto *running = static_cast<Running *>(context)) sink.end(&running->record, function.name(), running->inputs.c_str());
}

void listen_to_operators(bool on) { on ? at::reenableCallback(handle) : at::disableCallback(handle); }

} // namespace

extern "C" __attribute__((visibility("default"))) Listen *attach_hook(OperatorSink collector) {
    sink = collector;
    // The program's own ranges are left out: one that is seen only in some steps would pass for work.
    handle = at::addGlobalCallback(at::RecordFunctionCallback(on_start, on_end)
                                       .needsInputs(true)
                                       .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
    listen_to_operators(false);
    return listen_to_operators;
}
