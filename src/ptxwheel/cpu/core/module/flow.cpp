// Ranks a function's basic blocks so that each comes after all that can lead to it, and a loop's exits after
// the whole loop. Running the lowest rank first then brings diverged lanes together again, as a GPU does,
// however the compiler has arranged the text.
#include "module/module.hpp"

namespace {

using Graph = List<List<u32>>;

// Reverse postorder. Blocks that nothing reaches get rank 0.
List<u32> ranks_of(const Graph& successors) {
  List<u32> ranks(successors.size()), followed(successors.size()), stack(1);
  List<bool> seen(successors.size());
  u32 next_rank = successors.size();
  for (seen[0] = true; !stack.empty();) {
    const u32 block = stack.back();
    if (followed[block] == successors[block].size()) {
      ranks[block] = next_rank--, stack.pop_back();
    } else if (const u32 next = successors[block][followed[block]++]; !seen[next]) {
      seen[next] = true, stack.push_back(next);
    }
  }
  return ranks;
}

// Adds an edge from the end of each loop to every block that the loop leaves for.
Graph with_exits_after_loops(const Graph& successors, List<bool>& leaves_loop) {
  const List<u32> ranks = ranks_of(successors);
  Graph predecessors(successors.size()), result(successors.size());
  for (u32 block = 0; block < successors.size(); ++block)
    for (u32 next : successors[block]) predecessors[next].push_back(block), result[block].push_back(next);
  Graph bodies(successors.size());  // by header, whichever way leads back to it
  List<u32> loop_of(successors.size());
  u32 loop = 0;
  for (u32 latch = 0; latch < successors.size(); ++latch)
    for (u32 header : successors[latch]) {
      if (!ranks[latch] || ranks[header] > ranks[latch]) continue;
      List<u32> body;
      body.push_back(header);
      loop_of[header] = ++loop;
      if (latch != header) loop_of[latch] = loop, body.push_back(latch);
      for (size_t next = 1; next < body.size(); ++next)
        for (u32 before : predecessors[body[next]])
          if (loop_of[before] != loop && ranks[before] > ranks[header])
            loop_of[before] = loop, body.push_back(before);
      for (u32 block : body)
        for (u32 next : successors[block])
          if (loop_of[next] != loop && ranks[next] > ranks[block]) result[latch].push_back(next);
      bodies[header].append(body.data(), body.size());
    }
  for (const List<u32>& body : bodies) {
    ++loop;
    for (u32 block : body) loop_of[block] = loop;
    for (u32 block : body)
      for (u32 next : successors[block]) leaves_loop[block] |= loop_of[next] != loop;
  }
  return result;
}

}  // namespace

void order_blocks(const Image& image, const FunctionText& text, Function& function) {
  const size_t count = text.statements.size();
  const auto ends_block = [&](const Statement& statement) {
    for (const char* opcode : {"bra", "brx", "ret", "exit", "trap"})
      if (image.starts_with(statement, opcode)) return true;
    return false;
  };
  const auto for_targets = [&](const Statement& statement, auto visit) {
    for (i64 operand : statement.operands)
      image.for_leaves(operand, [&](const Node& node) {
        if (node.tag == Tag::LABEL) visit(node.value);
      });
  };

  List<bool> ends(count + 1);
  for (size_t at = 0; at < count; ++at)
    if ((ends[at] = ends_block(text.statements[at])))
      for_targets(text.statements[at], [&](i64 target) { function.code[target].joins = true; });
  List<u32> block_of(count + 1);
  for (size_t at = 1; at <= count; ++at)
    block_of[at] = block_of[at - 1] + (ends[at - 1] || function.code[at].joins);

  for (size_t at = 1; at <= count; ++at) function.code[at].starts_block = block_of[at] != block_of[at - 1];

  Graph successors(block_of[count] + 1);
  for (size_t at = 0; at < count; ++at) {
    List<u32>& next = successors[block_of[at]];
    if (ends[at]) for_targets(text.statements[at], [&](i64 target) { next.push_back(block_of[target]); });
    if (block_of[at + 1] != block_of[at] && (!ends[at] || text.statements[at].guard >= 0))
      next.push_back(block_of[at + 1]);
  }
  List<bool> leaves_loop(successors.size());
  const List<u32> ranks = ranks_of(with_exits_after_loops(successors, leaves_loop));
  for (size_t at = 0; at <= count; ++at) {
    function.code[at].rank = ranks[block_of[at]];
    // A guarded return has no successor to show it.
    const bool returns = ends[at] && successors[block_of[at]].size() == 1 && text.statements[at].guard >= 0;
    if (ends[at] && (leaves_loop[block_of[at]] || returns)) function.code[at].flags |= LEAVES_LOOP;
  }
  function.successors.resize(successors.size() + 1);
  for (size_t block = 0; block < successors.size(); ++block)
    for (u32 next : successors[block]) function.successors[ranks[block]].push_back(ranks[next]);
}

// A loop that polls is stuck only if these registers stay as they are. So a count of turns keeps it alive if
// the count can end it, and not if it only decides how long to sleep.
void find_steering(const Image& image, const FunctionText& text, Function& function,
                   const List<Operand>& places) {
  const size_t count = text.statements.size();
  Graph writers(places.size()), predecessors(function.successors.size());
  List<u32> last_of(function.successors.size()), waiting;
  for (u32 at = 0; at < count; ++at) {
    last_of[function.code[at].rank] = at;
    if (image.has_result(text.statements[at]) && !function.code[at].has(LEAVES_LOOP))
      image.for_leaves(text.statements[at].operands[0], [&](const Node& node) {
        if (node.tag == Tag::REGISTER) writers[node.value].push_back(at);
      });
  }
  for (u32 block = 0; block < function.successors.size(); ++block)
    for (u32 next : function.successors[block])
      if (next > block) predecessors[next].push_back(block);

  const auto add = [&](u32 at) {
    if (!function.code[at].has(STEERS)) function.code[at].flags |= STEERS, waiting.push_back(at);
  };
  const auto add_branches_to = [&](u32 block) {
    for (u32 before : predecessors[block])
      if (function.successors[before].size() > 1) add(last_of[before]);
  };
  List<bool> steers(places.size());
  const auto follow = [&](const Node& node) {
    if (node.tag != Tag::REGISTER || exchange(steers[node.value], true)) return;
    for (u32 at : writers[node.value]) {
      add(at);
      if (writers[node.value].size() > 1) add_branches_to(function.code[at].rank);
    }
    // Any other register follows from these and from memory.
    if (writers[node.value].size() > 1) function.steering.push_back(places[node.value]);
  };
  for (u32 at = 0; at < count; ++at)
    if (function.code[at].has(LEAVES_LOOP)) add(at);
  while (!waiting.empty()) {
    const u32 at = waiting.back(), block = function.code[at].rank;
    waiting.pop_back();
    const Statement& statement = text.statements[at];
    if (statement.guard >= 0) image.for_leaves(statement.guard, follow);
    const bool branches =
        at == last_of[block] && (function.code[at].has(LEAVES_LOOP) || function.successors[block].size() > 1);
    for (size_t index = !branches && image.has_result(statement); index < statement.operands.size; ++index)
      image.for_leaves(statement.operands[index], follow);
    if (branches && predecessors[block].size() == 1) add_branches_to(block);
  }
}
