// The sampler's k-d tree: its covers for the distance term, and each POI's nearest neighbours.
#include <queue>

#include "sampler.h"

namespace fastpoi {

void Sampler::build_tree(int threads) {
    // Each split halves its node, so the tree stays shallow even when thousands of POIs share one spot.
    std::vector<int32_t> leaves;
    nodes.push_back({{}, 0, int32_t(pois.size()), -1});
    for (int32_t at = 0; at < int32_t(nodes.size()); at++) {
        auto [box, begin, end, left] = nodes[at];
        if (end - begin <= LEAF_POIS) {
            leaves.push_back(at);
            continue;
        }
        nodes[at].left = nodes.size();
        nodes.push_back({{}, begin, begin + (end - begin) / 2, -1});
        nodes.push_back({{}, begin + (end - begin) / 2, end, -1});
    }
    for (int64_t level = 0; level < int64_t(nodes.size()); level = 2 * level + 1)
        parallel(threads, std::min<int64_t>(level + 1, nodes.size() - level), [&](Tasks& tasks) {
            for (int64_t task; tasks.take(task);) {
                Node& node = nodes[level + task];
                Box box{{2, 2, 2}, {-2, -2, -2}};
                for (int32_t at = node.begin; at < node.end; at++)
                    for (int axis = 0; axis < 3; axis++) {
                        box.low[axis] = std::min(box.low[axis], pois[at].at[axis]);
                        box.high[axis] = std::max(box.high[axis], pois[at].at[axis]);
                    }
                node.box = box;
                if (node.left < 0) continue;
                int widest = 0;
                for (int axis : {1, 2})
                    if (box.high[axis] - box.low[axis] > box.high[widest] - box.low[widest]) widest = axis;
                // Ids break ties, so that which side a POI falls on does not depend on the standard library.
                std::nth_element(&pois[node.begin], &pois[nodes[node.left].end], pois.data() + node.end,
                                 [widest](const Poi& a, const Poi& b) {
                                     return a.at[widest] < b.at[widest] ||
                                            (a.at[widest] == b.at[widest] && a.id < b.id);
                                 });
            }
        });

    if (nearest) sums = running_weights([&](int32_t at) { return at; }), reaches.resize(pois.size());
    leaf.resize(pois.size());
    leaf_covers.resize(leaves.size() * LEAF_PATCHES);
    parallel(threads, leaves.size(), [&](Tasks& tasks) {
        for (int64_t number; tasks.take(number);) {
            const Node& node = nodes[leaves[number]];
            for (int32_t at = node.begin; at < node.end; at++) leaf[pois[at].id] = number;
            std::vector<Patch> patches = nearest ? cover_nearest(node) : cover(node.box, LEAF_PATCHES, nullptr);
            patches.resize(LEAF_PATCHES, patches.back());
            std::copy(patches.begin(), patches.end(), &leaf_covers[number * LEAF_PATCHES]);
        }
    });
}

// Covers the catalogue for anchors inside `from`, always splitting the node whose bound wastes the most.
// With `anchor`, leaves split into single POIs, and those that it excludes are dropped.
std::vector<Sampler::Patch> Sampler::cover(const Box& from, int most_patches, const Anchor* anchor) const {
    struct Piece {
        double log_waste, log_bound;
        float near_km;
        int32_t begin, count, node;
        bool operator<(const Piece& other) const { return log_waste < other.log_waste; }
    };
    std::priority_queue<Piece> open;
    std::vector<Piece> done;
    auto add = [&](const Box& box, int32_t begin, int32_t count, int32_t node) {
        double near = 0, far = 0;
        for (int axis = 0; axis < 3; axis++) {
            double gap = std::max({box.low[axis] - from.high[axis], from.low[axis] - box.high[axis], 0.});
            double reach = std::max(box.high[axis] - from.low[axis], from.high[axis] - box.low[axis]);
            near += gap * gap, far += reach * reach;
        }
        float near_km = std::nextafter(float(arc_km(near)), 0.f);  // rounded down: it must stay a bound
        double log_bound = log_nearness + std::log(count) - near_km / decay_km;
        double waste = -std::expm1((near_km - arc_km(far)) / decay_km);
        Piece piece{log_bound + std::log(std::max(waste, 1e-9)), log_bound, near_km, begin, count, node};
        node >= 0 && (anchor || nodes[node].left >= 0) ? open.push(piece) : done.push_back(piece);
    };
    auto add_node = [&](int32_t node) {
        add(nodes[node].box, nodes[node].begin, nodes[node].end - nodes[node].begin, node);
    };
    add_node(0);
    while (!open.empty() && int(open.size() + done.size()) + 1 < most_patches) {
        const Node& node = nodes[open.top().node];
        open.pop();
        if (node.left >= 0) {
            add_node(node.left), add_node(node.left + 1);
            continue;
        }
        for (int32_t i = node.begin; i < node.end; i++)
            if (allows(*anchor, pois[i])) add(Box::around(pois[i]), i, 1, -1);
    }
    for (; !open.empty(); open.pop()) done.push_back(open.top());

    double log_popular = std::log(anchor && anchor->unvisited ? anchor->unvisited->total() : popularity_total);
    double top = log_popular;
    for (const Piece& piece : done) top = std::max(top, piece.log_bound);
    if (top == -INFINITY) return {only_popular};
    std::vector<double> upto{std::exp(log_popular - top)};
    for (const Piece& piece : done) upto.push_back(upto.back() + std::exp(piece.log_bound - top));
    std::vector<Patch> patches{only_popular};
    patches[0].upto = upto[0] / upto.back();
    for (size_t i = 0; i < done.size(); i++)
        patches.push_back({float(upto[i + 1] / upto.back()), done[i].near_km, done[i].begin, done[i].count});
    return patches;
}

Sampler::Reach Sampler::reach_to(const Node& node, const Poi& from) {
    double square = 0;
    for (int axis = 0; axis < 3; axis++) {
        double gap = std::max({node.box.low[axis] - from.at[axis], from.at[axis] - node.box.high[axis], 0.});
        square += gap * gap;
    }
    return {square * (1 - 1e-15), node.begin};  // a bound, however the sums are rounded
}

// Leaves `found` with the `nearest` POIs, or all if there are fewer, and the farthest of them last.
void Sampler::find_nearest(const Poi& from, std::vector<Reach>& found) const {
    Reach limit{INFINITY, 0};
    auto trim = [&] {
        if (found.empty()) return;
        const size_t kept = std::min<size_t>(nearest, found.size());
        std::nth_element(found.begin(), found.begin() + kept - 1, found.end());
        found.resize(kept), limit = found.back();
    };
    // The nearer child goes first, so the limit soon prunes the rest.
    auto visit = [&](auto& visit, const Node& node) -> void {
        if (node.left < 0) {
            for (int32_t at = node.begin; at < node.end; at++)
                if (Reach own = reach_to(pois[at], from); own < limit && &pois[at] != &from && is_drawable(pois[at]))
                    found.push_back(own);
            if (found.size() >= size_t(nearest) * (limit.first == INFINITY ? 1 : 2)) trim();
            return;
        }
        const Reach bounds[2] = {reach_to(nodes[node.left], from), reach_to(nodes[node.left + 1], from)};
        const int first = bounds[1] < bounds[0];
        for (int child : {first, 1 - first})
            if (bounds[child] < limit) visit(visit, nodes[node.left + child]);
    };
    found.clear();
    visit(visit, nodes[0]);
    trim();
}

// Finds the reach of a leaf's POIs, and covers their neighbours with patches that are proposed by their popularity.
std::vector<Sampler::Patch> Sampler::cover_nearest(const Node& own) {
    std::vector<Reach> found;
    for (int32_t at = own.begin; at < own.end; at++) {
        find_nearest(pois[at], found);
        reaches[at] = found.empty() ? Reach{-1, 0} : found.back();
    }
    // Splitting pays most for a heavy node that is far away, since those lie across the edge of a reach.
    std::priority_queue<std::pair<double, int32_t>> open;
    std::vector<int32_t> done;
    auto weight = [&](const Node& node) { return sums[node.end] - sums[node.begin]; };
    auto add = [&](int32_t number) {
        const Node& node = nodes[number];
        bool reached = false;
        for (int32_t at = own.begin; at < own.end; at++) reached |= reach_to(node, pois[at]) <= reaches[at];
        if (!reached || !(weight(node) > 0)) return;
        double far = 0;
        for (int axis = 0; axis < 3; axis++)
            far +=
                std::pow(std::max(node.box.high[axis] - own.box.low[axis], own.box.high[axis] - node.box.low[axis]), 2);
        const double inside = far > 0 ? std::min(reaches[own.begin].first / far, 1.) : 0;
        node.left < 0 ? done.push_back(number) : open.push({weight(node) * (1.001 - inside), number});
    };
    add(0);
    while (!open.empty() && open.size() + done.size() < LEAF_PATCHES) {
        const int32_t left = nodes[open.top().second].left;
        open.pop(), add(left), add(left + 1);
    }
    for (; !open.empty(); open.pop()) done.push_back(open.top().second);
    double total = 0, upto = 0;
    for (int32_t number : done) total += weight(nodes[number]);
    std::vector<Patch> patches;
    for (int32_t number : done) {
        const Node& node = nodes[number];
        patches.push_back({float((upto += weight(node)) / total), 0, node.begin, node.end - node.begin});
    }
    return patches.empty() ? std::vector<Patch>{{1, 0, 0, 0}} : patches;
}

}  // namespace fastpoi
