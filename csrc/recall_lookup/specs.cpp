// Tells _recall/compiled.py which specs the kernels take.
#include <string>

#include "common/recall.h"

namespace fastweight {
namespace {

using std::string, std::to_string;

template <class... Items>
string joined(const Items&... items) {
  return ((", " + string(items)) + ...).substr(2);
}

string field(const string& name, const string& value) { return '"' + name + "\": " + value; }
string field(const string& name, int value) { return field(name, to_string(value)); }
string flag(const string& name, bool value) { return field(name, value ? "true" : "false"); }

template <class Context>
string context_json(Context) {
  const string kind = '"' + string(Context::kKind) + '"';
  return '{' + joined(field("kind", kind), field("length", Context::kLength)) + '}';
}

template <class Spec>
string spec_json(Spec) {
  const auto list = [](auto... each) { return '[' + joined(context_json(each)...) + ']'; };
  string places;
  for (int each : Spec::kPlaces) places += ", " + to_string(each);
  return '{' +
         joined(field("contexts", std::apply(list, typename Spec::Contexts{})),
                field("places", '[' + places.substr(2) + ']'), field("features", kFeatureNames),
                field("from_document", Spec::kFromDocument),
                field("from_corpus", Spec::kFromCorpus), field("recent", Spec::kRecent),
                field("history", Spec::kHistory), field("blended", Spec::kBlended),
                field("gate_units", Spec::kGateUnits), field("key_bytes", Spec::kKeyBytes),
                field("nearest", Spec::kNearest), flag("sees_layout", Spec::kSeesLayout),
                flag("recent_samples", Spec::kRecentSamples)) +
         '}';
}

}  // namespace

// A list in JSON. The other kernels take a spec by its place there.
EXPORT const char* recall_specs() {
  static const string all =
      std::apply([](auto... each) { return '[' + joined(spec_json(each)...) + ']'; }, Specs{});
  return all.c_str();
}

}  // namespace fastweight
