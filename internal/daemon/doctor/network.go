package doctor

import (
	"fmt"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
)

func tryVeth() (string, error) {
	inner, err := netns.New()
	if err != nil {
		return "", err
	}
	defer inner.Close()
	outer, err := netns.NewOuter()
	if err != nil {
		return "", err
	}
	defer outer.Close()
	_, err = netns.Connect(inner, outer, policy.DefaultStandIns())
	return "joined two namespaces", err
}

// tryRule loads one rule in a namespace that nothing else uses.
func tryRule(what string, rule ...expr.Any) func() (string, error) {
	return func() (string, error) {
		namespace, err := netns.New()
		if err != nil {
			return "", err
		}
		defer namespace.Close()
		// The library dials in Flush, on the calling thread.
		err = namespace.Do(func() error {
			var conn nftables.Conn
			table := conn.AddTable(&nftables.Table{Name: "doctor", Family: nftables.TableFamilyINet})
			chain := conn.AddChain(&nftables.Chain{
				Name: "doctor", Table: table, Type: nftables.ChainTypeFilter,
				Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityMangle,
			})
			conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: append(rule, &expr.Counter{})})
			return conn.Flush()
		})
		if err != nil {
			return "", fmt.Errorf("the kernel refused %s: %w", what, err)
		}
		return "loaded " + what, nil
	}
}

func tproxyRule() []expr.Any {
	return []expr.Any{
		&expr.Immediate{Register: unix.NFT_REG_1, Data: []byte{0, 1}},
		&expr.TProxy{Family: unix.NFPROTO_IPV4, RegPort: unix.NFT_REG_1},
	}
}

func rejectRule() []expr.Any { return []expr.Any{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}} }

func logRule() []expr.Any {
	return []expr.Any{
		&expr.Limit{Type: expr.LimitTypePkts, Rate: 1, Unit: expr.LimitTimeSecond, Burst: 1},
		&expr.Log{Key: 1 << unix.NFTA_LOG_GROUP, Group: 1},
	}
}
