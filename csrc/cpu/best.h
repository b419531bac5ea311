// The k best of a row's candidates, which come in the order of their ids. The lower id wins a tie.

class Best {
public:
    std::vector<Candidate> found;  // best first after `trim`
    float worst = -INFINITY;       // a candidate must beat this

    void reset(int64_t count) { k = count, worst = -INFINITY, found.clear(); }

    // A short list stays in order. A long one grows to twice its length before it is thinned.
    INLINE void add(Candidate candidate) {
        found.push_back(candidate);
        if (k > SHORT) {
            if (int64_t(found.size()) < 2 * k) return;
            thin();
            if (2 * int64_t(found.size()) > 3 * k) trim();  // ties, or an outlier
            return;
        }
        Candidate *first = found.data(), *at = &found.back();
        for (; at > first && at[-1].score < candidate.score; at--) *at = at[-1];
        *at = candidate;
        if (int64_t(found.size()) > k) found.pop_back();
        if (int64_t(found.size()) == k) worst = found.back().score;
    }

    // By a radix sort, which is stable and has no branch to mispredict.
    void trim() {
        if (k <= SHORT || found.empty()) return;
        thin();
        auto key = [](Candidate c) { return uint32_t(bits(c.score + 0.f)) ^ (c.score < 0 ? 0 : 0x7fffffff); };
        uint32_t starts[4][256] = {};
        for (Candidate c : found)
            UNROLL for (int digit = 0; digit < 4; digit++) starts[digit][key(c) >> 8 * digit & 255]++;
        static thread_local std::vector<Candidate> spare;
        spare.resize(std::max(spare.size(), found.size()));
        Candidate *from = found.data(), *to = spare.data();
        for (int digit = 0; digit < 4; digit++, std::swap(from, to)) {
            std::exclusive_scan(starts[digit], starts[digit] + 256, starts[digit], 0u);
            for (size_t i = 0; i < found.size(); i++) to[starts[digit][key(from[i]) >> 8 * digit & 255]++] = from[i];
        }
        if (int64_t(found.size()) >= k) found.resize(k), worst = found.back().score;
    }

private:
    static constexpr int SHORT = 48;
    int64_t k = 0;

    // Drops most of those that cannot be among the best, by a histogram of the scores.
    void thin() {
        if (int64_t(found.size()) <= k) return;
        float low = INFINITY, high = -INFINITY;
        for (Candidate c : found) low = std::min(low, c.score), high = std::max(high, c.score);
        const float scale = 255 / (high - low);
        if (!(scale > 0 && scale < INFINITY)) return;
        auto bin = [=](float score) { return int((high - score) * scale); };
        uint32_t counts[256] = {};
        for (Candidate c : found) counts[bin(c.score)]++;
        int last = 0;
        for (int64_t seen = counts[0]; seen < k;) seen += counts[++last];
        Candidate* to = found.data();
        for (Candidate c : found) *to = c, to += bin(c.score) <= last;
        found.resize(to - found.data());
        low = high;
        for (Candidate c : found) low = std::min(low, c.score);
        worst = low;
    }
};

// What one stretch of POIs holds for one row.
struct Finding {
    Best best;
    float log2_sum = -INFINITY;
    int64_t count = 0;
};

// Joins a row's trimmed findings, which lie `stride` apart, into the first, and writes them.
inline void write_findings(const Catalogue& c, int64_t row, Finding* first, int64_t stretches, int64_t stride) {
    double top = -FLT_MAX, sum = 0;
    for (int64_t s = 0; s < stretches; s++) top = std::max<double>(top, first[s * stride].log2_sum);
    for (int64_t s = 0; s < stretches; s++) {
        sum += std::exp2(first[s * stride].log2_sum - top);
        if (!s) continue;
        first->count += first[s * stride].count;
        const std::vector<Candidate>&own = first->best.found, &later = first[s * stride].best.found;
        std::vector<Candidate> both(own.size() + later.size());
        const Candidate *a = own.data(), *b = later.data(), *a_end = a + own.size(), *b_end = b + later.size();
        both.resize(std::min<int64_t>(both.size(), c.top_ids.shape[1]));
        for (Candidate& to : both) {
            const bool is_later = a == a_end || (b < b_end && b->score > a->score);
            to = *(is_later ? b : a), b += is_later, a += !is_later;
        }
        first->best.found = std::move(both);
    }
    const std::vector<Candidate>& found = first->best.found;
    for (int64_t i = 0; i < c.top_ids.shape[1]; i++) {
        const Candidate own = i < int64_t(found.size()) ? found[i] : Candidate{-INFINITY, -1};
        c.top_scores.at(row)[i] = own.score, c.top_ids.at(row)[i] = own.id;
    }
    if (c.counts) c.counts[row] = first->count;
    if (c.lse) c.lse[row] = (top + std::log2(sum)) * LN2;
}
