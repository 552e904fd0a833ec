// The chunked forward pass in FP32, written once for the CPU and for CUDA's general kernel. It is
// included inside a back end's namespace, after a header that gives `Floats` (a vector, or one
// float) with its arithmetic, and a `Team` that shares out each step and finishes it before the
// next.

using delta::ByReader;
using delta::Chunk;
using delta::kBlock;
using delta::Product;
using delta::Rows;
using delta::Triangle;

class ChunkForward : protected delta::ChunkBuffers {
 public:
  AMAXIS_STEP ChunkForward(const Team& workers, const delta::Operands& operands, bool backward,
                           float* memory)
      : ChunkBuffers(operands, backward, memory), team(workers), in(operands) {}

  AMAXIS_STEP void run(const delta::ForwardJob& job, const delta::Stream& stream) {
    fetch_state(in.initial_state, stream.state_place(0), state);
    for (int index = 0; index < stream.chunks(); ++index) {
      const Chunk chunk = stream.chunk(index);
      deliver_state(state, job.chunk_states, chunk.state_place(0));
      find_updates(chunk);
      team.multiply(decayed.output, state, reads.output, {tokens, values, keys});
      team.multiply(pairs.output, u, reads.output,
                    {tokens, values, tokens, true, Triangle::lower_factor});
      deliver_tokens(reads.output, job.out, chunk);
      decay(state);
      team.multiply(transposed(k_at_end), u, state, {keys, values, tokens, true});
    }
    deliver_state(state, job.final_state, stream.state_place(0));
  }

 protected:
  // Everything up to `u`, from the state at the chunk's start.
  AMAXIS_STEP void find_updates(const Chunk& chunk) {
    tokens = delta::padded(chunk.tokens);
    fetch_chunk(chunk);
    apply_decays();
    if (in.per_channel()) {
      pair_by_channel();
    } else {
      pair_by_head();
    }
    team.sum_rows(
        tokens, keys,
        [&](int i, int c, Floats(&sums)[2]) {
          sums[0] += load(readers.output[i] + c) * load(k[i] + c);
        },
        [&](int i, float self, float /*unused*/) { pairs.output[i][i] = self; });
    team.multiply(decayed.update, state, reads.update, {tokens, values, keys, true});
    solve</*kBackward=*/false>(pairs.update, reads.update, u);
  }

  // Substitutes in `sums += earlier * results`, `results = beta * sums`, where `earlier` is
  // strictly lower triangular, or strictly upper if `kBackward`.
  template <bool kBackward>
  AMAXIS_STEP void solve(delta::Factor earlier, Rows sums, Rows results) {
    for (int done = 0; done < tokens; done += kBlock) {
      const int first = kBackward ? tokens - done - kBlock : done;
      const int solved = kBackward ? tokens - done : 0;
      team.multiply(earlier.from(first, solved), results.from(solved), sums.from(first),
                    {kBlock, values, done, true});
      team.for_each_column(values, [&](int c) {
        const auto token = [&](int step) { return first + (kBackward ? kBlock - 1 - step : step); };
        for (int step = 0; step < kBlock; ++step) {
          const Floats result = load(sums[token(step)] + c) * splat(beta[token(step)]);
          store(result, results[token(step)] + c);
          for (int later = step + 1; later < kBlock; ++later) {
            add_to(sums[token(later)] + c, splat(earlier.at(token(later), token(step))), result);
          }
        }
      });
    }
  }

  AMAXIS_STEP void decay(Rows a_state) {
    team.for_each(keys, values, [&](int channel, int c) {
      store(load(a_state[channel] + c) * splat(whole_decay[channel]), a_state[channel] + c);
    });
  }

  // An absent tensor reads as zeros, and is not written.
  AMAXIS_STEP void fetch_state(const Heads& from, Place first, Rows to) {
    team.for_each(keys, values, [&](int channel, int c) {
      const bool present = from && channel < in.k.width;
      store(present ? fetch(from, {first.outer, first.token, channel}, c) : splat(0.0f),
            to[channel] + c);
    });
  }
  AMAXIS_STEP void deliver_state(Rows from, const Heads& to, Place first) {
    team.for_each(to ? in.k.width : 0, to.width, [&](int channel, int c) {
      deliver(load(from[channel] + c), to, {first.outer, first.token, channel}, c);
    });
  }
  AMAXIS_STEP void fetch_tokens(const Heads& from, const Chunk& chunk, Rows to) {
    team.for_each(tokens, values, [&](int i, int c) {
      store(i < chunk.tokens ? fetch(from, chunk.place(i), c) : splat(0.0f), to[i] + c);
    });
  }
  AMAXIS_STEP void deliver_tokens(Rows from, const Heads& to, const Chunk& chunk) {
    team.for_each(to ? chunk.tokens : 0, to.width,
                  [&](int i, int c) { deliver(load(from[i] + c), to, chunk.place(i), c); });
  }

  AMAXIS_STEP static void add_to(float* sum, Floats first, Floats second) {
    store(multiply_add(first, second, load(sum)), sum);
  }

  const Team& team;
  const delta::Operands& in;
  int tokens = 0;  // of the current chunk, padded

 private:
  // Padding tokens neither decay nor write the state.
  AMAXIS_STEP void fetch_chunk(const Chunk& chunk) {
    team.for_each(tokens, keys, [&](int i, int c) {
      Floats key = splat(0.0f);
      Floats query = splat(0.0f);
      Floats g = splat(0.0f);
      if (i < chunk.tokens) {
        key = fetch(in.k, chunk.key_place(i), c);
        query = fetch(in.q, chunk.key_place(i), c);
        g = in.per_channel() ? fetch(in.g, chunk.place(i), c)
                             : splat(*in.g.at<const float>(chunk.place(i)));
      }
      store(key, k[i] + c);
      store(splat(0.0f) - key, readers.update[i] + c);
      store(splat(in.scale) * query, readers.output[i] + c);
      store(exp(g), gates[i] + c);
    });
    team.for_each_row(tokens, [&](int i) {
      beta[i] = i < chunk.tokens ? *in.beta.at<const float>(chunk.place(i)) : 0.0f;
    });
    fetch_tokens(in.v, chunk, reads.update);
  }

  // Every decay is a product of gates, so none is ever divided by.
  AMAXIS_STEP void apply_decays() {
    team.for_each_column(keys, [&](int c) {
      Floats since_start = splat(1.0f);
      Floats until_end = splat(1.0f);
      for (int i = 0, j = tokens - 1; i < tokens; ++i, --j) {
        since_start *= load(gates[i] + c);
        store(load(readers.update[i] + c) * since_start, decayed.update[i] + c);
        store(load(readers.output[i] + c) * since_start, decayed.output[i] + c);
        store(load(k[j] + c) * until_end, k_at_end[j] + c);
        until_end *= load(gates[j] + c);
      }
      store(since_start, whole_decay + c);
    });
  }

  // Both fill `pairs` below the diagonal, and clear the rest.
  AMAXIS_STEP void pair_by_head() {
    team.for_each_row(tokens, [&](int i) {
      float between = 1.0f;
      for (int j = tokens - 1; j >= 0; --j) {
        pair_decays[i][j] = j < i ? between *= gates[j + 1][0] : 0.0f;
      }
    });
    team.transpose(k, tokens, keys, spare);
    const Product product{tokens, tokens, keys, false, Triangle::lower_result};
    team.multiply(readers.update, spare, pairs.update, product);
    team.multiply(readers.output, spare, pairs.output, product);
    apply_pair_decays(pairs);
  }

  AMAXIS_STEP void pair_by_channel() {
    team.for_each(tokens, tokens, [&](int i, int j) {
      store(splat(0.0f), pairs.update[i] + j);
      store(splat(0.0f), pairs.output[i] + j);
    });
    const Rows aging = spare;  // the keys, decayed up to token i
    team.for_each(tokens, keys, [&](int j, int c) { store(load(k[j] + c), aging[j] + c); });
    for (int i = 1; i < tokens; ++i) {
      const float* const gate = gates[i];
      const float* const update = readers.update[i];
      const float* const output = readers.output[i];
      const auto age_and_read = [=](int j, int c, Floats(&sums)[2]) {
        const Floats key = load(aging[j] + c) * load(gate + c);
        store(key, aging[j] + c);
        sums[0] = multiply_add(load(update + c), key, sums[0]);
        sums[1] = multiply_add(load(output + c), key, sums[1]);
      };
      team.sum_rows(i, keys, age_and_read, [&](int j, float of_update, float of_output) {
        pairs.update[i][j] = of_update;
        pairs.output[i][j] = of_output;
      });
    }
  }

 protected:
  AMAXIS_STEP void apply_pair_decays(ByReader both) {
    team.for_each(tokens, tokens, [&](int i, int j) {
      const Floats between = load(pair_decays[i] + j);
      store(load(both.update[i] + j) * between, both.update[i] + j);
      store(load(both.output[i] + j) * between, both.output[i] + j);
    });
  }
};
