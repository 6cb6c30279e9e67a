#include "text.h"

#include <cmath>
#include <codecvt>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <locale>
#include <sstream>

namespace decoder {
namespace {

double to_number(const std::string& word, const std::string& place) {
  char* end = nullptr;
  const double value = std::strtod(word.c_str(), &end);
  if (word.empty() || end != word.c_str() + word.size() || !std::isfinite(float(value))) {
    throw Error(place + ": expected a number, but got '" + word.substr(0, 40) + "'");
  }
  return value;
}

int to_count(double value, int least, const std::string& place) {
  if (value >= least && value <= INT32_MAX && value == std::floor(value)) return value;
  throw Error(place + ": expected a whole number from " + std::to_string(least));
}

// Calls visit(numbers, place) for each line.
template <typename Visit>
void for_each_line(const std::string& path, Visit visit) {
  std::ifstream file(path);
  std::wstring_convert<std::codecvt_utf8<wchar_t, 0x10ffff, std::consume_header>> utf8("?", L"?");
  int64_t number = 0;
  for (std::string bytes; std::getline(file, bytes);) {
    std::string up_to_newline;
    for (const wchar_t character : utf8.from_bytes(bytes)) up_to_newline += character < 128 ? character : '?';
    // A line ends at LF, CRLF or CR.
    if (up_to_newline.empty() || up_to_newline.back() != '\r') up_to_newline += '\r';
    std::istringstream lines(up_to_newline);
    for (std::string line; std::getline(lines, line, '\r');) {
      const std::string place = "'" + path + "', line " + std::to_string(++number);
      std::istringstream words(line);
      std::vector<double> values;
      for (std::string word; words >> word;) values.push_back(to_number(word, place));
      visit(values, place);
    }
  }
  if (!file.eof()) throw Error("cannot read '" + path + "'");
}

}  // namespace

Flags::Flags(const Names& words) {
  const auto is_flag = [](const std::string& word) { return word.rfind("--", 0) == 0; };
  for (size_t index = 0; index < words.size(); ++index) {
    const std::string& word = words[index];
    if (!is_flag(word)) throw Error("expected a flag, but got '" + word + "'");
    const size_t sign = word.find('=');
    std::string& value = unread_[word.substr(0, sign)];
    if (sign != std::string::npos) {
      value = word.substr(sign + 1);
    } else if (index + 1 < words.size() && !is_flag(words[index + 1])) {
      value = words[++index];
    }
  }
}

std::optional<std::string> Flags::take(const std::string& name) {
  const auto entry = unread_.extract(name);
  return entry ? std::optional(entry.mapped()) : std::nullopt;
}

std::string Flags::text(const std::string& name, const char* fallback) {
  const auto value = take(name);
  if (!value && !fallback) throw Error("the flag " + name + " is missing");
  return value ? *value : fallback;
}

std::optional<int> Flags::count(const std::string& name, int least) {
  const auto value = take(name);
  return value ? std::optional(to_count(to_number(*value, name), least, name)) : std::nullopt;
}

double Flags::number(const std::string& name, double fallback) {
  const auto value = take(name);
  return value ? to_number(*value, name) : fallback;
}

bool Flags::is_set(const std::string& name) {
  const auto value = take(name);
  if (value && !value->empty()) throw Error("the flag " + name + " takes no value");
  return value.has_value();
}

void Flags::finish() const {
  if (!unread_.empty()) throw Error("this command has no flag " + unread_.begin()->first);
}

std::vector<Array> read_features(const std::string& path) {
  std::vector<Array> segments;
  bool is_open = false;
  for_each_line(path, [&](const std::vector<double>& values, const std::string& place) {
    const int64_t size = values.size();
    if (size && !is_open) segments.push_back(Array::zeros(kFloat, 4, {1, 0, size}));
    if (!(is_open = size > 0)) return;
    if (size != segments[0].shape[2]) throw Error(place + ": this frame has another size than the first");
    const std::vector<float> frame(values.begin(), values.end());
    const char* first = reinterpret_cast<const char*>(frame.data());
    segments.back().bytes.insert(segments.back().bytes.end(), first, first + 4 * size);
    ++segments.back().shape[1];
  });
  return segments;
}

std::vector<Labels> read_labels(const std::string& path) {
  std::vector<Labels> sequences;
  for_each_line(path, [&](const std::vector<double>& values, const std::string& place) {
    if (!values.empty()) sequences.emplace_back();
    for (const double value : values) sequences.back().push_back(to_count(value, 0, place));
  });
  return sequences;
}

}  // namespace decoder
