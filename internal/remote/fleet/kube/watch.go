// Package kube follows the two things that a node needs from Kubernetes: a Service's endpoints,
// and whether the node is cordoned. It only lists and watches, in the background, so no request
// of a client's waits for the API server. It needs no privilege on the host.
package kube

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/jpillora/backoff"
)

// DefaultAccount is where a Pod has its service account.
const DefaultAccount = "/var/run/secrets/kubernetes.io/serviceaccount"

// watchSeconds is how long one watch lasts. The objects are then listed again.
const watchSeconds = 600

// Client calls the API server as a service account.
type Client struct {
	server, account, namespace string
	transport                  *http.Transport
	log                        *slog.Logger
}

// New finds the API server as a Pod does. account is a directory with the files token, ca.crt and namespace.
func New(account string, log *slog.Logger) (*Client, error) {
	host, port := os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")
	if host == "" || port == "" {
		return nil, errors.New("KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not set, as they are in a Pod")
	}
	namespace, err := os.ReadFile(filepath.Join(account, "namespace"))
	if err != nil {
		return nil, err
	}
	authority, err := os.ReadFile(filepath.Join(account, "ca.crt"))
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(authority) {
		return nil, fmt.Errorf("%s/ca.crt has no certificate", account)
	}
	return &Client{
		server: "https://" + net.JoinHostPort(host, port), account: account, namespace: strings.TrimSpace(string(namespace)), log: log,
		transport: &http.Transport{
			TLSClientConfig: &tls.Config{RootCAs: roots}, DialContext: (&net.Dialer{Timeout: 5 * time.Second}).DialContext,
			TLSHandshakeTimeout: 10 * time.Second, ResponseHeaderTimeout: 30 * time.Second,
			// Pings end a watch whose server has vanished.
			ForceAttemptHTTP2: true, HTTP2: &http.HTTP2Config{SendPingTimeout: 10 * time.Second, PingTimeout: 10 * time.Second},
		},
	}, nil
}

func (c *Client) get(ctx context.Context, path string) (io.ReadCloser, error) {
	// The kubelet replaces the token before it expires.
	token, err := os.ReadFile(filepath.Join(c.account, "token"))
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, c.server+path, nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer "+strings.TrimSpace(string(token)))
	response, err := c.transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		defer response.Body.Close()
		var status struct{ Message string }
		_ = json.NewDecoder(response.Body).Decode(&status) // The code alone says enough.
		return nil, fmt.Errorf("the API server answers %s: %s", response.Status, status.Message)
	}
	return response.Body, nil
}

// Meta is the part that every object has.
type Meta struct {
	Metadata struct{ Name, ResourceVersion string }
}

func (m Meta) name() string { return m.Metadata.Name }

type object interface{ name() string }

// collection is the objects at a path, which has a query, and what to do when they change.
type collection[T object] struct {
	client  *Client
	path    string
	changed func([]T)
	objects map[string]T
}

// follow lists the objects, and returns the function that goes on watching them until its context
// ends. While the API server is away, the last that it said stays in force.
func follow[T object](ctx context.Context, client *Client, path string, changed func([]T)) (run func(context.Context), _ error) {
	c := &collection[T]{client: client, path: path, changed: changed}
	version, err := c.list(ctx)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context) {
		pause := backoff.Backoff{Min: 200 * time.Millisecond, Max: 5 * time.Second, Jitter: true}
		for err := c.watch(ctx, version); ctx.Err() == nil; {
			if err != nil {
				client.log.Warn("cannot watch Kubernetes; what it last said stays in force", "path", path, "error", err)
			} else {
				pause.Reset()
			}
			select {
			case <-ctx.Done():
			case <-time.After(pause.Duration()):
			}
			if version, err = c.list(ctx); err == nil {
				err = c.watch(ctx, version)
			}
		}
	}, nil
}

func (c *collection[T]) list(ctx context.Context) (version string, _ error) {
	body, err := c.client.get(ctx, c.path)
	if err != nil {
		return "", err
	}
	defer body.Close()
	var list struct {
		Meta
		Items []T
	}
	if err := json.NewDecoder(body).Decode(&list); err != nil {
		return "", err
	}
	c.objects = map[string]T{}
	for _, item := range list.Items {
		c.objects[item.name()] = item
	}
	c.changed(list.Items)
	return list.Metadata.ResourceVersion, nil
}

// watch applies the changes since a version, until the server ends the watch.
func (c *collection[T]) watch(ctx context.Context, version string) error {
	body, err := c.client.get(ctx, fmt.Sprintf("%s&watch=true&timeoutSeconds=%d&resourceVersion=%s", c.path, watchSeconds, url.QueryEscape(version)))
	if err != nil {
		return err
	}
	defer body.Close()
	for events := json.NewDecoder(body); ; {
		var event struct {
			Type   string
			Object T
		}
		if err := events.Decode(&event); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		switch event.Type {
		case "ADDED", "MODIFIED":
			c.objects[event.Object.name()] = event.Object
		case "DELETED":
			delete(c.objects, event.Object.name())
		default:
			return fmt.Errorf("the watch ended with an event of the type %q", event.Type)
		}
		c.changed(slices.Collect(maps.Values(c.objects)))
	}
}
