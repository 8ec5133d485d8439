// Parses the variables that settings.h describes. A bad value ends the process.
#include "settings.h"

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "runtime.h"

namespace stand_in {
namespace {

std::string text(const char* variable, const char* otherwise) {
  const char* value = getenv(variable);
  return value && *value ? value : otherwise;
}

std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> items;
  for (size_t start = 0, end; start <= list.size(); start = end + 1) {
    end = std::min(list.find(',', start), list.size());
    items.push_back(list.substr(start, end - start));
  }
  return items;
}

bool parse(const std::string& digits, long least, long most, long& value) {
  char* end;
  value = strtol(digits.c_str(), &end, 10);
  return !digits.empty() && !*end && value >= least && value <= most;
}

long checked(const char* variable, const std::string& digits, long least, long most) {
  long value;
  if (!parse(digits, least, most, value))
    fatal("%s has \"%s\", not a number from %ld to %ld", variable, digits.c_str(), least, most);
  return value;
}

long number(const char* variable, const char* otherwise, long least, long most) {
  return checked(variable, text(variable, otherwise), least, most);
}

std::vector<Card> read_cards() {
  auto architectures = split(text("STAND_IN_ARCHS", "gfx1030"));
  auto bars = split(text("STAND_IN_LARGE_BAR", "1"));
  std::vector<Card> cards(number("STAND_IN_DEVICES", "2", 0, kMaxCards));
  for (size_t i = 0; i < cards.size(); i++)
    cards[i] = {architectures[i % architectures.size()],
                checked("STAND_IN_LARGE_BAR", bars[i % bars.size()], 0, 1) == 1};
  return cards;
}

// As in HIP, the list ends at the first entry that names no device.
std::vector<int> select(const std::vector<int>& cards, const char* variable) {
  const char* list = getenv(variable);
  if (!list) return cards;
  std::vector<int> chosen;
  for (const std::string& item : split(list)) {
    long index;
    if (!parse(item, 0, long(cards.size()) - 1, index)) break;
    if (!std::count(chosen.begin(), chosen.end(), cards[index])) chosen.push_back(cards[index]);
  }
  return chosen;
}

std::vector<int> read_visible(size_t cards) {
  std::vector<int> all(cards);
  std::iota(all.begin(), all.end(), 0);
  const char* hip = getenv("HIP_VISIBLE_DEVICES") ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES";
  return select(select(all, "ROCR_VISIBLE_DEVICES"), hip);
}

Link link_between(int from, int to, const std::string& access) {
  if (access == "full") return Link::Sound;
  if (access == "none") return Link::Absent;
  if (access == "one-way") return from < to ? Link::Sound : Link::Absent;
  if (access == "partial") return from / 2 == to / 2 ? Link::Sound : Link::Absent;
  if (access == "stalled") return Link::Stalls;
  size_t colon = access.find(':');
  std::string name = access.substr(0, colon);
  Link flaw = name == "false" ? Link::LosesWrites : name == "stale" ? Link::Stale : Link::Slow;
  if (flaw == Link::Slow && name != "slow") fatal("STAND_IN_PEER_ACCESS cannot be \"%s\"", access.c_str());
  if (colon == access.npos) return flaw;
  for (const std::string& item : split(access.substr(colon + 1))) {
    int a, b;
    if (sscanf(item.c_str(), "%d>%d", &a, &b) != 2)
      fatal("STAND_IN_PEER_ACCESS has \"%s\", not a link such as 0>1", item.c_str());
    if (a == from && b == to) return flaw;
  }
  return Link::Sound;
}

void read_version(Settings& read) {
  constexpr int kUsualMinors[] = {2, 3, 0};
  const char* variable = "STAND_IN_HIP_VERSION";
  std::string version = text(variable, "6");
  size_t dot = version.find('.');
  read.hip_version = checked(variable, version.substr(0, dot), 5, 7);
  read.hip_minor = dot == version.npos ? kUsualMinors[read.hip_version - 5]
                                       : checked(variable, version.substr(dot + 1), 0, 9);
}

void read_links(Settings& read) {
  std::string access = text("STAND_IN_PEER_ACCESS", "full");
  for (size_t to = 0; to < read.cards.size(); to++) {
    // These cards get coarse-grained memory when they ask for uncached.
    bool is_coarse = read.cards[to].architecture.rfind("gfx120", 0) == 0 && !read.has_hip(7, 2);
    for (size_t from = 0; from < read.cards.size(); from++) {
      Link link = link_between(from, to, access);
      read.links[from][to] = from == to ? Link::Sound : is_coarse && link == Link::Sound ? Link::Stale : link;
    }
  }
}

Speed read_speed(const char* variable, const char* otherwise) {
  auto figures = split(text(variable, otherwise));
  if (figures.size() != 2) fatal("%s needs a latency and a bandwidth", variable);
  return {checked(variable, figures[0], 1, INT_MAX), checked(variable, figures[1], 10, INT_MAX)};
}

Calls read_calls(const char* variable) {
  std::string value = text(variable, "");
  if (value.empty()) return {};
  if (value.rfind("hip", 0) != 0) return {"", checked(variable, value, 1, LONG_MAX)};
  size_t colon = value.find(':');
  if (colon == value.npos) return {value, 0};
  return {value.substr(0, colon), checked(variable, value.substr(colon + 1), 1, LONG_MAX)};
}

Settings read_settings() {
  Settings read{};
  read.cards = read_cards();
  read.visible = read_visible(read.cards.size());
  read_version(read);
  read_links(read);
  std::string link = text("STAND_IN_LINK", "pcie");
  if (link != "pcie" && link != "xgmi") fatal("STAND_IN_LINK cannot be \"%s\"", link.c_str());
  read.is_xgmi = link == "xgmi";
  read.own_speed = read_speed("STAND_IN_OWN_SPEED", "700,400000");
  read.peer_speed = read_speed("STAND_IN_PEER_SPEED", read.is_xgmi ? "1500,100000" : "1500,20000");
  read.host_speed = read_speed("STAND_IN_HOST_SPEED", "2500,20000");
  read.interrupt = number("STAND_IN_INTERRUPT", "0", 0, INT_MAX);
  read.counts_traffic = number("STAND_IN_TRAFFIC", "0", 0, 1);
  read.multiprocessors = number("STAND_IN_MULTIPROCESSORS", "8", 1, 512);
  read.memory = number("STAND_IN_MEMORY", "4294967296", 0, LONG_MAX);
  read.hardware_queues = number("GPU_MAX_HW_QUEUES", "4", 1, 128);
  read.hang = read_calls("STAND_IN_HANG");
  read.slow = read_calls("STAND_IN_SLOW");
  read.fail = read_calls("STAND_IN_FAIL");
  read.slow_ms = number("STAND_IN_SLOW_MS", "200", 0, INT_MAX);
  read.damaged_size = number("STAND_IN_DAMAGE", "0", 0, LONG_MAX);
  read.trace = number("STAND_IN_TRACE", "0", 0, 1);
  read.report = number("STAND_IN_REPORT", "0", 0, 1);
  return read;
}

}  // namespace

const Settings& settings() {
  static const Settings& parsed = *new Settings(read_settings());
  return parsed;
}

}  // namespace stand_in
