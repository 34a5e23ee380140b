// Counts a warp's memory traffic. Lanes run one after another, so their accesses are matched up
// afterwards: the n-th of each lane from one line of source count as one instruction.
#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "machine.h"

namespace emulator {

class Traffic {
 public:
  struct Access {
    int lane;
    uintptr_t address;
    int bytes;
    bool shared, write;
  };

  void record(const Access& access, CallSite site) {
    Line& line = lines_[{site.file, site.line, access.bytes, access.shared}];
    const size_t turn = line.turns[access.lane]++;
    if (turn == line.instructions.size()) line.instructions.emplace_back();
    line.instructions[turn].push_back(access);
  }

  // Call when all lanes have met.
  void settle(Counts& counts) {
    for (const auto& [key, line] : lines_) {
      for (const Instruction& instruction : line.instructions) {
        instruction[0].shared ? count_banks(instruction, counts)
                              : count_sectors(instruction, counts);
      }
    }
    lines_.clear();
  }

 private:
  using Instruction = std::vector<Access>;
  struct Line {
    size_t turns[32] = {};
    std::vector<Instruction> instructions;
  };

  static void count_sectors(const Instruction& instruction, Counts& counts) {
    std::set<uintptr_t> sectors;
    for (const Access& access : instruction) sectors.insert(access.address / 32);
    (instruction[0].write ? counts.global_written : counts.global_read) += 32 * sectors.size();
  }

  // A pass serves one word from each of 32 banks, to 128 bytes' worth of lanes.
  static void count_banks(const Instruction& instruction, Counts& counts) {
    std::map<int, std::map<int, std::set<uintptr_t>>> groups;
    for (const Access& access : instruction) {
      const int words = std::max(1, access.bytes / 4);
      for (uintptr_t word = access.address / 4; word < access.address / 4 + words; ++word) {
        groups[access.lane * words / 32][word % 32].insert(word);
      }
    }
    for (const auto& [group, banks] : groups) {
      size_t passes = 0;
      for (const auto& [bank, words] : banks) passes = std::max(passes, words.size());
      counts.shared_passes += 1;
      counts.shared_conflicts += passes - 1;
    }
  }

  std::map<std::tuple<const char*, int, int, bool>, Line> lines_;
};

}  // namespace emulator
